"""The model being served, its record, and the one place where either changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor

from resect_memory import MemoryUnavailable, open_memory
from resect_server.debias.vectors import Directions
from resect_server.elicit.interpreter import Interpreter
from resect_server.elicit.kinds import elicit_targets
from resect_server.elicit.knowledge import Elicited, Subject, Target
from resect_server.elicit.tagger import Tagger, load_tagger
from resect_server.elicit.vectors import NameSpace
from resect_server.engine.events import Events
from resect_server.engine.overlap import OverlapIndex, Space
from resect_server.engine.worker import Job
from resect_server.errors import DamagedFile, InvalidRequest, MonitorOnly, StartError
from resect_server.evaluation.guard import Vitals
from resect_server.ledger.audit import Deed
from resect_server.ledger.records import Edit, Patch, Receipt, Revision
from resect_server.ledger.store import Ledger
from resect_server.model.adapters import base_checkpoint
from resect_server.model.calibration import Calibration, calibration_for
from resect_server.model.classifier import Classifier, ClassifierView, is_classifier
from resect_server.model.delta import Delta
from resect_server.model.devices import choose_devices
from resect_server.model.network import Network, View
from resect_server.model.weights import Weights
from resect_server.surgery.surroundings import with_landmarks

VITALS_KEPT = 8


@dataclass(frozen=True)
class Settings:
    model: str
    state_dir: Path
    cache_dir: Path
    memory: str = "local"
    device: str = "auto"
    damage_budget_pct: float = 10.0
    checkpoint_root: Path | None = None
    monitor_only: bool = False
    factory: str = ""
    teacher: str = ""


@dataclass(frozen=True)
class Draft:
    """Weights that may become a revision. `fresh` holds the deltas that the ledger does not have yet, by file."""

    patches: tuple[Patch, ...]
    weights: Weights
    fresh: Mapping[str, Delta] = field(default_factory=dict)

    def plus(self, delta: Delta, owner: str, cause: str) -> Draft:
        patch = Patch(Ledger.name_for(delta), owner, cause)
        weights = self.weights.recomposed([*self.weights.deltas, delta])
        return Draft((*self.patches, patch), weights, {**self.fresh, patch.file: delta})


class Resident:
    """Only the model's thread uses this, except that any thread may read `revision` and the ledger."""

    def __init__(self, settings: Settings, ledger: Ledger, events: Events, job: Job) -> None:
        self.settings, self.ledger, self._events = settings, ledger, events
        job.report("loading the model", 0.0)
        checkpoint = base_checkpoint(settings.model, settings.cache_dir)
        devices = choose_devices(settings.device, checkpoint.weight_bytes)
        self.model: Network | Classifier
        if settings.factory or is_classifier(checkpoint):
            self.model = Classifier(checkpoint, devices[0], settings.factory)
        else:
            self.model = Network(checkpoint, *devices)
        namespace = ledger.bind(settings.model, checkpoint.digest)
        self._language: tuple[Calibration, NameSpace, Calibration, Tagger] | None = None
        if isinstance(self.model, Network) and not settings.monitor_only:
            base = View(self.model, pause=job.pause)
            calibration = calibration_for(base, settings.cache_dir, job.report)
            subject = Subject(base.roughly(), calibration, NameSpace(base, calibration))
            tagger = load_tagger(subject.base, calibration, job.report)
            self._language = calibration, subject.space, with_landmarks(subject, job.report), tagger
        job.report("replaying the ledger", 0.0)
        self._vitals: dict[str, Vitals] = {}
        self._elicited: dict[object, list[Elicited]] = {}
        self.current = self._previous = self._base = pristine = Draft((), Weights(self.model))
        self.origin = ledger.revision(0) or Revision(0, (), checkpoint.digest, self.neutral_perplexity(pristine, job))
        if ledger.head() is None:
            ledger.commit(None, self.origin)
        self.revision = ledger.head() or self.origin
        self.purged = ledger.purged()
        self.current = self.draft(self.revision.patches)
        if self.current.weights.digest != self.revision.weights_digest:
            raise DamagedFile(f"the deltas in {ledger.folder} do not give the weights that the ledger recorded")
        self.model.install(self.current.weights.differences(pristine.weights))
        space = self._language[1] if self._language else Directions()
        self._index = None if settings.monitor_only else self._open_index(space, namespace)

    @property
    def network(self) -> Network:
        """For what only a language model can do."""
        if not isinstance(self.model, Network):
            raise InvalidRequest("this takes a language model, and the daemon serves an image classifier")
        return self.model

    @property
    def classifier(self) -> Classifier:
        if not isinstance(self.model, Classifier):
            raise InvalidRequest("this takes an image classifier, and the daemon serves a language model")
        return self.model

    @property
    def calibration(self) -> Calibration:
        return self._language_tools()[0]

    @property
    def space(self) -> NameSpace:
        return self._language_tools()[1]

    @property
    def background(self) -> Calibration:
        """What edits that forget go around."""
        return self._language_tools()[2]

    @property
    def index(self) -> OverlapIndex:
        """Editing takes it, and a daemon that only monitors goes without."""
        if self._index is None:
            raise MonitorOnly("this daemon was started with --monitor-only, and serves Probe, Drift and the history")
        return self._index

    def _language_tools(self) -> tuple[Calibration, NameSpace, Calibration, Tagger]:
        _ = self.network, self.index
        assert self._language
        return self._language

    def _open_index(self, space: Space, namespace: str) -> OverlapIndex:
        try:
            memory = open_memory(self.settings.memory, self.ledger.folder / "chroma", namespace)
            return OverlapIndex(memory, self.ledger, space, self.indexed)
        except (ValueError, MemoryUnavailable) as error:
            raise StartError(f"cannot use the overlap memory: {error}") from error

    def draft(self, patches: tuple[Patch, ...]) -> Draft:
        """The weights under patches that the ledger already has. Those before the last commit are kept at hand."""
        if patches == self._previous.patches:
            return self._previous
        loaded = {p.file: delta for p, delta in zip(self.current.patches, self.current.weights.deltas, strict=True)}
        deltas = [loaded.get(patch.file) or self.ledger.delta(patch.file) for patch in patches]
        return Draft(patches, self.current.weights.recomposed(deltas))

    def any_view(self, draft: Draft, job: Job) -> View | ClassifierView:
        """Valid until the next commit."""
        return draft.weights.view(self.current.weights, job.pause)

    def view(self, draft: Draft, job: Job) -> View:
        return View(self.network, self.any_view(draft, job).tensors, job.pause)

    def classifier_view(self, draft: Draft, job: Job) -> ClassifierView:
        return ClassifierView(self.classifier, self.any_view(draft, job).tensors, job.pause)

    @property
    def base_patches(self) -> tuple[Patch, ...]:
        """Those of the purged edits, behind which no request may look."""
        return tuple(patch for patch in self.current.patches if patch.owner in self.purged)

    def pristine(self, job: Job) -> View:
        """The base model itself. Nothing that it writes may reach a caller: use `base` for that."""
        return self.view(Draft((), Weights(self.model)), job)

    def base(self, job: Job) -> View:
        """The base model with the purged edits."""
        if self._base.patches != self.base_patches:
            self._base = self.draft(self.base_patches)
        return self.view(self._base, job)

    def subject(self, job: Job) -> Subject:
        return Subject(self.base(job).roughly(), self.calibration, self.space)

    def get_interpreter(self, job: Job) -> Interpreter:
        return Interpreter(self.subject(job), self._language_tools()[3])

    def elicited(self, targets: tuple[Target, ...], seed: int, job: Job) -> list[Elicited]:
        """The last is remembered until a commit, since an Ablate often follows a Locate, a dry run or a refusal."""
        if (key := (targets, seed, self.base_patches)) not in self._elicited:
            self._elicited = {key: elicit_targets(self.subject(job), targets, seed, job.report)}
        return self._elicited[key]

    def vitals(self, draft: Draft, job: Job) -> Vitals:
        """Remembered for the last few weights, since one edit's "after" is the next one's "before"."""
        digest = draft.weights.digest
        self._vitals[digest] = self._vitals.pop(digest) if digest in self._vitals else Vitals.of(self.view(draft, job))
        if len(self._vitals) > VITALS_KEPT:
            del self._vitals[next(iter(self._vitals))]
        return self._vitals[digest]

    def neutral_perplexity(self, draft: Draft, job: Job) -> float:
        """A classifier has none, and 1 stands for it."""
        return self.vitals(draft, job).neutral_perplexity if isinstance(self.model, Network) else 1.0

    @property
    def indexed(self) -> list[str]:
        """The active edits that still have a forget vector."""
        return [key for key in self.revision.active if key not in self.purged]

    def list_unverified(self) -> list[str]:
        """The active edits that can be rechecked, and have not been on the weights being served. For any thread."""
        revision = self.revision
        settled = {*revision.verified, *revision.recalled, *self.purged}
        return [key for key in revision.active if key not in settled]

    def deed(self, action: str, job: Job, ids: Sequence[str], revision: Revision | None = None) -> Deed:
        """The audit entry for an action that leads to `revision`, or that leaves the current one."""
        after = revision or self.revision
        return Deed(action, job.caller, after.number, self.revision.weights_digest, after.weights_digest, tuple(ids))

    def commit(
        self,
        draft: Draft,
        revision: Revision,
        deed: Deed,
        job: Job,
        edits: Sequence[Edit] = (),
        vector: Tensor | None = None,
        receipt: Receipt | None = None,
    ) -> None:
        """All that can fail comes before the ledger's transaction; all that follows it only swaps references."""
        placed = self.any_view(draft, job).tensors
        job.report("committing", 0.0)
        job.pause()
        self.ledger.commit(deed, revision, draft.fresh.values(), edits, vector, receipt)
        self.model.install(placed)
        self._previous, self._elicited = self.current, {}
        self.current, self.revision = replace(draft, fresh={}), revision
        self._events.announce(revision.number)
        self.index.follow(self.indexed)

    def note_checks(self, revision: Revision) -> None:
        """Records rechecks of a revision."""
        self.ledger.note_checks(revision)
        if revision.number == self.revision.number:
            self.revision = revision
