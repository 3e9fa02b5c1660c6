"""A callback that has the daemon check each checkpoint that the Hugging Face Trainer saves. It needs transformers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from resect.client import Client
from resect.errors import ResectError
from resect.uploads import BASE_DESCRIPTOR, describe_base
from resect.v1 import drift_pb2

type Metrics = dict[str, float]


class DriftCallback(TrainerCallback):
    """Stops the run on a critical alert. If the check itself fails, every process raises: that is not "no drift".

    `client`'s daemon serves the model that the run started from. Each checkpoint's weights are uploaded, or with
    `upload=False` read in place, under the daemon's --checkpoint-root. With `capture_as`, each is kept as the capture
    `CAPTURE_AS/STEP`. `results` holds the responses by step, on the main process.

    A PEFT checkpoint is measured on the weights that it was trained on, which are identified by digest. With
    `upload=False`, that digest is written to resect-base.json in the checkpoint.
    """

    def __init__(
        self,
        client: Client,
        *,
        upload: bool = True,
        baseline: str = "",
        capture_as: str = "",
        sentinels: Sequence[Mapping[str, str]] = (),
        thresholds: Mapping[str, float] | None = None,
    ) -> None:
        self.results: dict[int, drift_pb2.DriftResponse] = {}
        self._client, self._upload, self._capture_as = client, upload, capture_as
        self._options: dict[str, Any] = {"baseline": baseline, "sentinels": sentinels, "thresholds": thresholds}
        self._unlogged: Metrics = {}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Better to learn of a missing daemon now than after hours of training."""
        if args.save_strategy == "no":
            raise ValueError("DriftCallback checks saved checkpoints, and save_strategy is 'no'")
        self._agreed(state, None)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._unlogged = self._agreed(state, Path(args.output_dir or ".").resolve() / f"checkpoint-{state.global_step}")
        state.log_history.append({**self._unlogged, "epoch": state.epoch or 0.0, "step": state.global_step})
        control.should_training_stop |= bool(self._unlogged["drift/should_stop"])

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **options: Any) -> None:
        """The figures also go with the Trainer's next log line, for the callbacks that come after this one."""
        options["logs"].update(self._unlogged)
        self._unlogged = {}

    def _agreed(self, state: TrainerState, folder: Path | None) -> Metrics:
        """The main process asks the daemon, and every process gets its answer or its error."""
        answer: list[Metrics | tuple[type[ResectError], str, str]] = [{}]
        if state.is_world_process_zero:
            try:
                answer[0] = self._check(state.global_step, folder)
            except ResectError as error:
                answer[0] = type(error), str(error), error.reason
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.broadcast_object_list(answer)
        if isinstance(answer[0], tuple):
            kind, message, reason = answer[0]
            raise kind(f"drift was not checked: {message}", reason)
        return answer[0]

    def _check(self, step: int, folder: Path | None) -> Metrics:
        if folder is None:
            self._client.status()
            return {}
        if not self._upload and (descriptor := describe_base(folder)):
            try:
                (folder / BASE_DESCRIPTOR).write_bytes(descriptor)
            except OSError as error:
                raise ResectError(f"cannot write {error.filename}: {error.strerror}", "WRITE_FAILED") from error
        checkpoint = self._client.upload(folder) if self._upload else str(folder)
        capture = self._capture_as and f"{self._capture_as}/{step}"
        self.results[step] = found = self._client.drift(checkpoint=checkpoint, capture=capture, **self._options)
        figures = {field.name: getattr(found.overall, field.name) for field in found.overall.DESCRIPTOR.fields}
        figures |= {"alerts": len(found.alerts), "should_stop": found.should_stop}
        return {f"drift/{name}": float(value) for name, value in figures.items()}
