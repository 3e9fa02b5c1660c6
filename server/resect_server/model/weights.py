"""The weights as a pure function of the base checkpoint and a list of deltas."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from resect.audit.digests import weights_digest
from resect_server.model.checkpoint import tensor_hash
from resect_server.model.classifier import Classifier, ClassifierView
from resect_server.model.delta import Delta, added, rounded
from resect_server.model.devices import on_host
from resect_server.model.network import Network, View

SUMS_FROM_DELTAS = 6
SUMS_BYTES = 1 << 30


@dataclass(frozen=True)
class Weights:
    """`tensors` holds the touched tensors in their stored dtype, and `hashes` their hashes. Neither ever changes.

    `originals` holds the base's own values of the same. All stay in the host's memory, since a GPU has none to spare.
    `sums` keeps some of them unrounded, so that one more delta does not mean adding up all those before it again.
    """

    model: Network | Classifier
    deltas: tuple[Delta, ...] = ()
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    hashes: Mapping[str, str] = field(default_factory=dict)
    originals: Mapping[str, Tensor] = field(default_factory=dict)
    sums: Mapping[str, Tensor] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        return weights_digest({**self.model.checkpoint.hashes, **self.hashes})

    def recomposed(self, deltas: Sequence[Delta]) -> Weights:
        """The weights under other deltas. Tensors whose changes are the same are shared, not computed again."""
        keys, device = sorted({key for delta in deltas for key in delta}), self.model.device
        tensors, hashing, sums, room = {}, {}, {}, SUMS_BYTES
        with ThreadPoolExecutor() as pool:
            originals = dict(zip(keys, pool.map(self._original, keys), strict=True))
            for key, original in originals.items():
                changes, known = ([delta[key] for delta in some if key in delta] for some in (deltas, self.deltas))
                goes_on = list(map(id, changes[: len(known)])) == list(map(id, known))
                total = self.sums.get(key) if goes_on else None
                if goes_on and len(changes) == len(known):
                    tensors[key] = self.tensors[key]
                else:
                    start, rest = (original, changes) if total is None else (total, changes[len(known) :])
                    total = added(start.to(device), rest)
                    tensors[key] = on_host(rounded(total, original.dtype), device)
                    hashing[key] = pool.submit(tensor_hash, tensors[key])
                if total is not None and len(changes) >= SUMS_FROM_DELTAS and (room := room - total.nbytes) >= 0:
                    sums[key] = total.cpu()
        hashes = {key: hashing[key].result() if key in hashing else self.hashes[key] for key in keys}
        return Weights(self.model, tuple(deltas), tensors, hashes, originals, sums)

    def _original(self, key: str) -> Tensor:
        if key in self.originals:
            return self.originals[key]
        return on_host(self.model.checkpoint.pristine(key), self.model.device)

    def differences(self, resident: Weights) -> dict[str, Tensor]:
        """The tensors that turn `resident` into these weights."""
        restored = {key: tensor for key, tensor in resident.originals.items() if key not in self.tensors}
        return restored | {
            key: self.tensors[key] for key in self.tensors if resident.hashes.get(key) != self.hashes[key]
        }

    def files(self) -> dict[str, Iterator[bytes]]:
        """The checkpoint that holds these weights: each file's bytes, by its path."""
        checkpoint = self.model.checkpoint
        return {
            p.relative_to(checkpoint.folder).as_posix(): checkpoint.stream(p, self.tensors) for p in checkpoint.files()
        }

    def view(self, resident: Weights, pause: Callable[[], None]) -> View | ClassifierView:
        """Runs these weights, for as long as the model holds `resident`."""
        model = self.model
        plain = View(model, pause=pause) if isinstance(model, Network) else ClassifierView(model, pause=pause)
        return plain.substitute(self.differences(resident))
