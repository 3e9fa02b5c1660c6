"""The asyncio client."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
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


class AsyncClient:
    """`Client` for asyncio, with the same methods. Create it inside the event loop that will use it."""

    def __init__(
        self, address: str | None = None, *, timeout: float | None = None, credentials: Credentials | None = None
    ) -> None:
        address, options = requests.address_or_default(address), (*requests.CHANNEL_OPTIONS, call_policy())
        self.address = address
        tls = (credentials or Credentials.from_environment()).for_channel()
        self._channel = (
            grpc.aio.secure_channel(address, tls, options) if tls else grpc.aio.insecure_channel(address, options)
        )
        self._stub = with_deadlines(SurgeryServiceStub(self._channel))
        self._timeout = timeout

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def wait_until_ready(self, timeout: float | None = None, on_progress: OnProgress | None = None) -> None:
        start_time = time.monotonic()
        events = self._stub.Watch(pb.WatchRequest(), timeout=timeout, wait_for_ready=True)
        try:
            with translated():
                async for event in events:
                    if event.HasField("revision"):
                        events.cancel()
                        return
                    if on_progress and event.HasField("progress"):
                        on_progress(event.progress)
        except AccessError as error:
            if error.code != grpc.StatusCode.PERMISSION_DENIED:
                raise
        await self._poll_until_ready(start_time, timeout)

    async def _poll_until_ready(self, start_time: float, timeout: float | None) -> None:
        """For a reader, who may not call Watch."""
        while True:
            with suppress(UnavailableError), translated():
                await self._stub.GetStatus(pb.GetStatusRequest(), timeout=get_remaining_seconds(start_time, timeout))
                return
            await asyncio.sleep(READY_POLL_SECONDS)

    async def locate(
        self, forget_text: str, *, on_progress: OnProgress | None = None, **options: Unpack[requests.LocateOptions]
    ) -> pb.LocateResponse:
        request = build(pb.LocateRequest, forget_text=forget_text, **options)
        return await self._follow(self._stub.Locate, request, on_progress)

    async def ablate(
        self, forget_text: str, *, on_progress: OnProgress | None = None, **options: Unpack[requests.AblateOptions]
    ) -> pb.AblateResponse:
        request = build(pb.AblateRequest, forget_text=forget_text, **options)
        return await self._follow(self._stub.Ablate, request, on_progress)

    async def rollback(
        self,
        ablation_id: str | None = None,
        *,
        on_progress: OnProgress | None = None,
        **options: Unpack[requests.RollbackOptions],
    ) -> pb.RollbackResponse:
        return await self._follow(self._stub.Rollback, requests.rollback(ablation_id, options), on_progress)

    async def begin_batch(
        self, targets: Iterable[Target], **options: Unpack[requests.BatchOptions]
    ) -> operations_pb2.Operation:
        return (await self._call(self._stub.AblateBatch, requests.batch(targets, options))).operation

    async def ablate_batch(
        self,
        targets: Iterable[Target],
        *,
        on_progress: OnProgress | None = None,
        on_outcome: OnOutcome | None = None,
        **options: Unpack[requests.BatchOptions],
    ) -> operations_pb2.Operation:
        operation = await self.begin_batch(targets, **options)
        return await self.wait(operation.name, on_progress=on_progress, on_outcome=on_outcome)

    async def wait(
        self, name: str, *, on_progress: OnProgress | None = None, on_outcome: OnOutcome | None = None
    ) -> operations_pb2.Operation:
        follower = Follower(name, on_progress, on_outcome)
        while follower.wants_more:
            follower.take(await self._call(self._stub.GetOperation, follower.request(self._timeout)))
        return follower.operation

    async def get_operation(self, name: str, first_outcome: int = 0) -> operations_pb2.Operation:
        request = build(operations_pb2.GetOperationRequest, name=name, first_outcome=first_outcome)
        return (await self._call(self._stub.GetOperation, request)).operation

    async def operations(self) -> list[operations_pb2.Operation]:
        pages = self._pages(self._stub.ListOperations, operations_pb2.ListOperationsRequest())
        return [operation async for page in pages for operation in page.operations]

    async def cancel(self, name: str) -> operations_pb2.Operation:
        return (
            await self._call(self._stub.CancelOperation, build(operations_pb2.CancelOperationRequest, name=name))
        ).operation

    async def probe(self, prompt: str = "", **options: Unpack[requests.ProbeOptions]) -> pb.ProbeResponse:
        return await self._call(self._stub.Probe, requests.probe(prompt, options))

    async def evaluate(
        self,
        ablation_id: str = "",
        *,
        on_progress: OnProgress | None = None,
        **options: Unpack[requests.EvaluateOptions],
    ) -> pb.EvaluateResponse:
        request = build(evaluation_pb2.EvaluateRequest, ablation_id=ablation_id, **options)
        response = await self._follow(self._stub.Evaluate, request, on_progress)
        if not response.HasField("operation"):
            return response
        return evaluated(response, await self.wait(response.operation.name, on_progress=on_progress))

    async def report(
        self, ablation_id: str, *, redact: bool = False, on_progress: OnProgress | None = None
    ) -> audit_pb2.GetReportResponse:
        request = build(audit_pb2.GetReportRequest, ablation_id=ablation_id, redact=redact)
        return await self._follow(self._stub.GetReport, request, on_progress)

    async def public_key(self) -> audit_pb2.GetPublicKeyResponse:
        return await self._call(self._stub.GetPublicKey, audit_pb2.GetPublicKeyRequest())

    async def audit_log(self) -> audit_pb2.ListAuditEntriesResponse:
        log = audit_pb2.ListAuditEntriesResponse()
        async for page in self._pages(self._stub.ListAuditEntries, audit_pb2.ListAuditEntriesRequest(page_size=100)):
            log.MergeFrom(page)
        log.ClearField("next_page_token")
        return log

    async def purge(
        self, ablation_id: str | None = None, **options: Unpack[requests.PurgeOptions]
    ) -> audit_pb2.PurgeResponse:
        return await self._call(self._stub.Purge, requests.purge(ablation_id, options))

    async def drift(
        self, *, on_progress: OnProgress | None = None, **options: Unpack[requests.DriftOptions]
    ) -> drift_pb2.DriftResponse:
        return await self._follow(self._stub.Drift, build(drift_pb2.DriftRequest, **options), on_progress)

    async def captures(self) -> list[drift_pb2.Capture]:
        pages = self._pages(self._stub.ListCaptures, drift_pb2.ListCapturesRequest())
        return [capture async for page in pages for capture in page.captures]

    async def upload(self, folder: str | os.PathLike[str]) -> str:
        with translated():
            return (await self._stub.UploadCheckpoint(uploads.pieces(folder), timeout=self._timeout)).checkpoint

    async def upload_examples(self, source: Source, *, paired: bool = False) -> str:
        upload = Upload(source, paired)
        try:
            with translated():
                return (await self._stub.UploadExamples(iter(upload), timeout=self._timeout)).examples
        finally:
            upload.check()

    async def topology(self, sentinels: Sentinels = ()) -> drift_pb2.GetTopologyResponse:
        return await self._call(self._stub.GetTopology, build(drift_pb2.GetTopologyRequest, sentinels=sentinels))

    async def triangulate(self, concept: str, sentinels: Sentinels = ()) -> drift_pb2.TriangulateResponse:
        request = build(drift_pb2.TriangulateRequest, concept=concept, sentinels=sentinels)
        return await self._call(self._stub.Triangulate, request)

    async def status(self) -> pb.GetStatusResponse:
        return await self._call(self._stub.GetStatus, pb.GetStatusRequest())

    async def get_edit(self, ablation_id: str) -> pb.Edit:
        return (await self._call(self._stub.GetEdit, build(pb.GetEditRequest, ablation_id=ablation_id))).edit

    async def list_edits(
        self, page_size: int = 0, page_token: str = "", **options: Unpack[requests.HistoryOptions]
    ) -> pb.ListEditsResponse:
        request = build(pb.ListEditsRequest, page_size=page_size, page_token=page_token, **options)
        return await self._call(self._stub.ListEdits, request)

    async def edits(self, **options: Unpack[requests.HistoryOptions]) -> AsyncIterator[pb.Edit]:
        async for page in self._pages(self._stub.ListEdits, build(pb.ListEditsRequest, **options)):
            for edit in page.edits:
                yield edit

    async def export(
        self,
        folder: str | os.PathLike[str],
        *,
        on_progress: OnProgress | None = None,
        **options: Unpack[requests.ExportOptions],
    ) -> Exported:
        request = build(pb.ExportRequest, **options)
        with receiving(folder, request.adapter, on_progress) as receiver, translated():
            async for piece in self._stub.Export(request, timeout=self._timeout):
                receiver.write(piece)
            return await asyncio.to_thread(receiver.finish)

    async def watch(self, request_id: str = "") -> AsyncIterator[pb.WatchResponse]:
        events = self._stub.Watch(pb.WatchRequest(request_id=request_id))
        try:
            with translated():
                async for event in events:
                    yield event
        finally:
            events.cancel()

    async def _call[Response](self, method: Callable[..., Awaitable[Response]], request: Any) -> Response:
        with translated(getattr(request, "request_id", "")):
            return await method(request, timeout=self._timeout)

    async def _pages(self, method: Any, request: Any) -> AsyncIterator[Any]:
        while True:
            yield (page := await self._call(method, request))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def _follow[Response](
        self, method: Callable[..., Awaitable[Response]], request: Any, on_progress: OnProgress | None
    ) -> Response:
        if on_progress is None:
            return await self._call(method, request)
        events = self._stub.Watch(pb.WatchRequest(request_id=request.request_id), timeout=self._timeout)

        async def relay(report: OnProgress) -> None:
            with suppress(grpc.RpcError):
                while isinstance(event := await events.read(), pb.WatchResponse):
                    if event.HasField("progress"):
                        report(event.progress)

        with suppress(grpc.RpcError):
            await events.read()
        relaying = asyncio.create_task(relay(on_progress))
        try:
            return await self._call(method, request)
        finally:
            relaying.cancel()
            events.cancel()
