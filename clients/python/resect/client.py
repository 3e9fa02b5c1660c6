"""The blocking client."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Self, Unpack

import grpc

from resect import requests, uploads
from resect.credentials import Credentials
from resect.errors import AccessError, UnavailableError, translated
from resect.examples import Source, Upload
from resect.export import Exported, receiving
from resect.operations import Follower, OnOutcome, evaluated
from resect.policy import READY_POLL_SECONDS, call_policy, get_remaining_seconds, with_deadlines
from resect.requests import OnProgress, Sentinels, Target, build
from resect.v1 import audit_pb2, drift_pb2, evaluation_pb2, operations_pb2
from resect.v1 import surgery_pb2 as pb
from resect.v1.surgery_pb2_grpc import SurgeryServiceStub


class Client:
    """A connection to one daemon. Responses are the proto's messages, and failures are `ResectError`s.

    `address` defaults to RESECT_ADDRESS, then to 127.0.0.1:50051. `timeout`, in seconds, applies to each call, in
    place of the deadlines in `resect.policy`. `credentials` default to those of the environment.
    """

    def __init__(
        self, address: str | None = None, *, timeout: float | None = None, credentials: Credentials | None = None
    ) -> None:
        address, options = requests.address_or_default(address), (*requests.CHANNEL_OPTIONS, call_policy())
        self.address = address
        tls = (credentials or Credentials.from_environment()).for_channel()
        self._channel = grpc.secure_channel(address, tls, options) if tls else grpc.insecure_channel(address, options)
        self._stub = with_deadlines(SurgeryServiceStub(self._channel))
        self._timeout = timeout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def wait_until_ready(self, timeout: float | None = None, on_progress: OnProgress | None = None) -> None:
        """Wait for the daemon to listen, load and calibrate. With a reader's token there is no progress."""
        start_time = time.monotonic()
        events = self._stub.Watch(pb.WatchRequest(), timeout=timeout, wait_for_ready=True)
        try:
            with translated():
                for event in events:
                    if event.HasField("revision"):
                        events.cancel()
                        return
                    if on_progress and event.HasField("progress"):
                        on_progress(event.progress)
        except AccessError as error:
            if error.code != grpc.StatusCode.PERMISSION_DENIED:
                raise
        self._poll_until_ready(start_time, timeout)

    def _poll_until_ready(self, start_time: float, timeout: float | None) -> None:
        """For a reader, who may not call Watch."""
        while True:
            with suppress(UnavailableError), translated():
                self._stub.GetStatus(pb.GetStatusRequest(), timeout=get_remaining_seconds(start_time, timeout))
                return
            time.sleep(READY_POLL_SECONDS)

    def locate(
        self, forget_text: str, *, on_progress: OnProgress | None = None, **options: Unpack[requests.LocateOptions]
    ) -> pb.LocateResponse:
        """Where the target is held, and what an edit would put at risk."""
        return self._follow(self._stub.Locate, build(pb.LocateRequest, forget_text=forget_text, **options), on_progress)

    def ablate(
        self, forget_text: str, *, on_progress: OnProgress | None = None, **options: Unpack[requests.AblateOptions]
    ) -> pb.AblateResponse:
        """Remove the target, or raise a `RefusalError` and change nothing."""
        return self._follow(self._stub.Ablate, build(pb.AblateRequest, forget_text=forget_text, **options), on_progress)

    def rollback(
        self,
        ablation_id: str | None = None,
        *,
        on_progress: OnProgress | None = None,
        **options: Unpack[requests.RollbackOptions],
    ) -> pb.RollbackResponse:
        """Undo one edit, or all of a `reference`, or with `to_revision` go back to that revision's weights."""
        return self._follow(self._stub.Rollback, requests.rollback(ablation_id, options), on_progress)

    def begin_batch(
        self, targets: Iterable[Target], **options: Unpack[requests.BatchOptions]
    ) -> operations_pb2.Operation:
        """Hand over many targets as one job, which runs whether or not anyone follows it."""
        return (self._call(self._stub.AblateBatch, requests.batch(targets, options))).operation

    def ablate_batch(
        self,
        targets: Iterable[Target],
        *,
        on_progress: OnProgress | None = None,
        on_outcome: OnOutcome | None = None,
        **options: Unpack[requests.BatchOptions],
    ) -> operations_pb2.Operation:
        """`begin_batch`, then `wait`. A refused target raises nothing: its outcome has a `reason`."""
        operation = self.begin_batch(targets, **options)
        return self.wait(operation.name, on_progress=on_progress, on_outcome=on_outcome)

    def wait(
        self, name: str, *, on_progress: OnProgress | None = None, on_outcome: OnOutcome | None = None
    ) -> operations_pb2.Operation:
        """An operation once it has ended, with all of its outcomes."""
        follower = Follower(name, on_progress, on_outcome)
        while follower.wants_more:
            follower.take(self._call(self._stub.GetOperation, follower.request(self._timeout)))
        return follower.operation

    def get_operation(self, name: str, first_outcome: int = 0) -> operations_pb2.Operation:
        """An operation as it stands, with up to 100 outcomes."""
        request = build(operations_pb2.GetOperationRequest, name=name, first_outcome=first_outcome)
        return (self._call(self._stub.GetOperation, request)).operation

    def operations(self) -> list[operations_pb2.Operation]:
        pages = self._pages(self._stub.ListOperations, operations_pb2.ListOperationsRequest())
        return [operation for page in pages for operation in page.operations]

    def cancel(self, name: str) -> operations_pb2.Operation:
        return (
            self._call(self._stub.CancelOperation, build(operations_pb2.CancelOperationRequest, name=name))
        ).operation

    def probe(self, prompt: str = "", **options: Unpack[requests.ProbeOptions]) -> pb.ProbeResponse:
        """Run the model on a prompt, on chat `messages`, on `images` or on uploaded `examples`."""
        return self._call(self._stub.Probe, requests.probe(prompt, options))

    def evaluate(
        self,
        ablation_id: str = "",
        *,
        on_progress: OnProgress | None = None,
        **options: Unpack[requests.EvaluateOptions],
    ) -> pb.EvaluateResponse:
        """Try to bring back one request's target, or with no id every edit's. Waits for the operation, if it is one."""
        request = build(evaluation_pb2.EvaluateRequest, ablation_id=ablation_id, **options)
        response = self._follow(self._stub.Evaluate, request, on_progress)
        if not response.HasField("operation"):
            return response
        return evaluated(response, self.wait(response.operation.name, on_progress=on_progress))

    def report(
        self, ablation_id: str, *, redact: bool = False, on_progress: OnProgress | None = None
    ) -> audit_pb2.GetReportResponse:
        """The signed report on an edit or on a refused request, as `json` and as `html`."""
        request = build(audit_pb2.GetReportRequest, ablation_id=ablation_id, redact=redact)
        return self._follow(self._stub.GetReport, request, on_progress)

    def public_key(self) -> audit_pb2.GetPublicKeyResponse:
        return self._call(self._stub.GetPublicKey, audit_pb2.GetPublicKeyRequest())

    def audit_log(self) -> audit_pb2.ListAuditEntriesResponse:
        """Every entry, with the seal on the log's end."""
        log = audit_pb2.ListAuditEntriesResponse()
        for page in self._pages(self._stub.ListAuditEntries, audit_pb2.ListAuditEntriesRequest(page_size=100)):
            log.MergeFrom(page)
        log.ClearField("next_page_token")
        return log

    def purge(
        self, ablation_id: str | None = None, **options: Unpack[requests.PurgeOptions]
    ) -> audit_pb2.PurgeResponse:
        """Wipe a request's text from the daemon. Its edit can never be rolled back, rechecked or replayed again."""
        return self._call(self._stub.Purge, requests.purge(ablation_id, options))

    def drift(
        self, *, on_progress: OnProgress | None = None, **options: Unpack[requests.DriftOptions]
    ) -> drift_pb2.DriftResponse:
        """Compare the current weights, or a `checkpoint`, with a baseline."""
        return self._follow(self._stub.Drift, build(drift_pb2.DriftRequest, **options), on_progress)

    def captures(self) -> list[drift_pb2.Capture]:
        pages = self._pages(self._stub.ListCaptures, drift_pb2.ListCapturesRequest())
        return [capture for page in pages for capture in page.captures]

    def upload(self, folder: str | os.PathLike[str]) -> str:
        """Send a checkpoint's weights. Returns what to give as `checkpoint` to `drift` or `evaluate`."""
        with translated():
            return (self._stub.UploadCheckpoint(uploads.pieces(folder), timeout=self._timeout)).checkpoint

    def upload_examples(self, source: Source, *, paired: bool = False) -> str:
        """Send a set of texts or images. Returns what to name it by in a `concept`, in `steering` or in `probe`."""
        upload = Upload(source, paired)
        try:
            with translated():
                return (self._stub.UploadExamples(iter(upload), timeout=self._timeout)).examples
        finally:
            upload.check()

    def topology(self, sentinels: Sentinels = ()) -> drift_pb2.GetTopologyResponse:
        return self._call(self._stub.GetTopology, build(drift_pb2.GetTopologyRequest, sentinels=sentinels))

    def triangulate(self, concept: str, sentinels: Sentinels = ()) -> drift_pb2.TriangulateResponse:
        request = build(drift_pb2.TriangulateRequest, concept=concept, sentinels=sentinels)
        return self._call(self._stub.Triangulate, request)

    def status(self) -> pb.GetStatusResponse:
        return self._call(self._stub.GetStatus, pb.GetStatusRequest())

    def get_edit(self, ablation_id: str) -> pb.Edit:
        return (self._call(self._stub.GetEdit, build(pb.GetEditRequest, ablation_id=ablation_id))).edit

    def list_edits(
        self, page_size: int = 0, page_token: str = "", **options: Unpack[requests.HistoryOptions]
    ) -> pb.ListEditsResponse:
        """One page of the history."""
        request = build(pb.ListEditsRequest, page_size=page_size, page_token=page_token, **options)
        return self._call(self._stub.ListEdits, request)

    def edits(self, **options: Unpack[requests.HistoryOptions]) -> Iterator[pb.Edit]:
        """The whole history, oldest first."""
        for page in self._pages(self._stub.ListEdits, build(pb.ListEditsRequest, **options)):
            yield from page.edits

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        on_progress: OnProgress | None = None,
        **options: Unpack[requests.ExportOptions],
    ) -> Exported:
        """Write the merged checkpoint to a new or empty folder, and check it against the daemon's digest."""
        request = build(pb.ExportRequest, **options)
        with receiving(folder, request.adapter, on_progress) as receiver, translated():
            for piece in self._stub.Export(request, timeout=self._timeout):
                receiver.write(piece)
            return receiver.finish()

    def watch(self, request_id: str = "") -> Iterator[pb.WatchResponse]:
        """Progress and new revisions, until the iterator is closed."""
        with translated():
            yield from self._stub.Watch(pb.WatchRequest(request_id=request_id))

    def _call[Response](self, method: grpc.UnaryUnaryMultiCallable[Any, Response], request: Any) -> Response:
        with translated(getattr(request, "request_id", "")):
            return method(request, timeout=self._timeout)

    def _pages(self, method: Any, request: Any) -> Iterator[Any]:
        while True:
            yield (page := self._call(method, request))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def _follow[Response](
        self, method: grpc.UnaryUnaryMultiCallable[Any, Response], request: Any, on_progress: OnProgress | None
    ) -> Response:
        if on_progress is None:
            return self._call(method, request)
        with translated(request.request_id):
            events = self._stub.Watch(pb.WatchRequest(request_id=request.request_id), timeout=self._timeout)
            # Progress is a courtesy: only the call itself says how it went.
            with suppress(grpc.RpcError):
                next(events)
            call = method.future(request, timeout=self._timeout)

            def end_watch(_: object) -> None:
                events.cancel()

            call.add_done_callback(end_watch)
            try:
                with suppress(grpc.RpcError):
                    for event in events:
                        if event.HasField("progress"):
                            on_progress(event.progress)
                return call.result()
            finally:
                call.cancel()
