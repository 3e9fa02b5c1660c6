"""SurgeryService: parse, call the engine, build the response."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from google.protobuf.message import Message
from grpc import ServicerContext
from pydantic import BaseModel

from resect.v1 import audit_pb2, concepts_pb2, drift_pb2, evaluation_pb2, operations_pb2
from resect.v1 import surgery_pb2 as pb
from resect.v1.surgery_pb2_grpc import SurgeryServiceServicer
from resect_server.engine import examples, history, requests
from resect_server.engine.atlas import MapRequest
from resect_server.engine.engine import Engine
from resect_server.engine.worker import Caller
from resect_server.errors import InvalidRequest
from resect_server.rpc.access import Access
from resect_server.rpc.convert import build, parse, parse_batch, wrap
from resect_server.rpc.status import answering
from resect_server.rpc.streams import CHECKPOINT_UPLOADS, EXAMPLE_UPLOADS, EXPORTS

MAX_ID_CHARACTERS = 256


class Servicer(SurgeryServiceServicer):
    def __init__(self, engine: Engine, access: Access) -> None:
        self._engine, self._access = engine, access

    def Locate(self, request: pb.LocateRequest, context: ServicerContext) -> pb.LocateResponse:
        return self._work(request, context, requests.LocateRequest, self._engine.locate, pb.LocateResponse())

    def MapTargets(self, request: pb.MapTargetsRequest, context: ServicerContext) -> pb.MapTargetsResponse:
        return self._work(request, context, MapRequest, self._engine.map_targets, pb.MapTargetsResponse())

    def Ablate(self, request: pb.AblateRequest, context: ServicerContext) -> pb.AblateResponse:
        return self._work(request, context, requests.AblateRequest, self._engine.ablate, pb.AblateResponse())

    def AblateBatch(self, request: pb.AblateBatchRequest, context: ServicerContext) -> pb.AblateBatchResponse:
        with self._answering(request, context) as caller:
            operation = self._engine.ablate_batch(parse_batch(request), caller)
            return wrap(self._revision, "operation", operation, pb.AblateBatchResponse())

    def Rollback(self, request: pb.RollbackRequest, context: ServicerContext) -> pb.RollbackResponse:
        return self._work(request, context, requests.RollbackRequest, self._engine.rollback, pb.RollbackResponse())

    def Probe(self, request: pb.ProbeRequest, context: ServicerContext) -> pb.ProbeResponse:
        return self._work(request, context, requests.ProbeRequest, self._engine.probe, pb.ProbeResponse())

    def Evaluate(self, request: evaluation_pb2.EvaluateRequest, context: ServicerContext) -> pb.EvaluateResponse:
        return self._work(request, context, requests.EvaluateRequest, self._engine.evaluate, pb.EvaluateResponse())

    def GetReport(self, request: audit_pb2.GetReportRequest, context: ServicerContext) -> audit_pb2.GetReportResponse:
        return self._work(request, context, requests.ReportRequest, self._engine.report, audit_pb2.GetReportResponse())

    def Purge(self, request: audit_pb2.PurgeRequest, context: ServicerContext) -> audit_pb2.PurgeResponse:
        return self._work(request, context, requests.PurgeRequest, self._engine.purge, audit_pb2.PurgeResponse())

    def Drift(self, request: drift_pb2.DriftRequest, context: ServicerContext) -> drift_pb2.DriftResponse:
        return self._work(request, context, requests.DriftRequest, self._engine.drift, drift_pb2.DriftResponse())

    def GetTopology(
        self, request: drift_pb2.GetTopologyRequest, context: ServicerContext
    ) -> drift_pb2.GetTopologyResponse:
        return self._work(
            request, context, requests.SentinelsRequest, self._engine.topology, drift_pb2.GetTopologyResponse()
        )

    def Triangulate(
        self, request: drift_pb2.TriangulateRequest, context: ServicerContext
    ) -> drift_pb2.TriangulateResponse:
        return self._work(
            request, context, requests.TriangulateRequest, self._engine.triangulate, drift_pb2.TriangulateResponse()
        )

    def ListCaptures(
        self, request: drift_pb2.ListCapturesRequest, context: ServicerContext
    ) -> drift_pb2.ListCapturesResponse:
        with self._answering(request, context):
            return build(
                self._engine.monitor.captures(parse(request, requests.PageRequest)), drift_pb2.ListCapturesResponse()
            )

    def UploadCheckpoint(
        self, request_iterator: Iterator[drift_pb2.UploadCheckpointRequest], context: ServicerContext
    ) -> drift_pb2.UploadCheckpointResponse:
        with (
            self._answering(drift_pb2.UploadCheckpointRequest(), context) as caller,
            CHECKPOINT_UPLOADS.acquire_slot(context) as stream,
        ):
            name = self._engine.upload_checkpoint(((p.path, p.data) for p in stream.receive(request_iterator)), caller)
            return drift_pb2.UploadCheckpointResponse(revision=self._revision, checkpoint=name)

    def UploadExamples(
        self, request_iterator: Iterator[concepts_pb2.UploadExamplesRequest], context: ServicerContext
    ) -> concepts_pb2.UploadExamplesResponse:
        with (
            self._answering(concepts_pb2.UploadExamplesRequest(), context),
            EXAMPLE_UPLOADS.acquire_slot(context) as stream,
        ):
            request_iterator = stream.receive(request_iterator)
            pieces = (
                examples.Piece(p.name, p.text, p.image, p.label, p.group, p.pair, p.continues) for p in request_iterator
            )
            return build(examples.receive(self._engine.resident, pieces), concepts_pb2.UploadExamplesResponse())

    def GetPublicKey(
        self, request: audit_pb2.GetPublicKeyRequest, context: ServicerContext
    ) -> audit_pb2.GetPublicKeyResponse:
        with self._answering(request, context):
            audit = self._engine.resident.ledger.audit
            return audit_pb2.GetPublicKeyResponse(revision=self._revision, pem=audit.public_pem, key_id=audit.key_id)

    def ListAuditEntries(
        self, request: audit_pb2.ListAuditEntriesRequest, context: ServicerContext
    ) -> audit_pb2.ListAuditEntriesResponse:
        with self._answering(request, context):
            page = history.list_audit_entries(self._engine.resident, parse(request, requests.PageRequest))
            return build(page, audit_pb2.ListAuditEntriesResponse())

    def GetOperation(
        self, request: operations_pb2.GetOperationRequest, context: ServicerContext
    ) -> operations_pb2.GetOperationResponse:
        with self._answering(request, context):
            operation = self._engine.operations.get(parse(request, requests.OperationRequest))
            return wrap(self._revision, "operation", operation, operations_pb2.GetOperationResponse())

    def ListOperations(
        self, request: operations_pb2.ListOperationsRequest, context: ServicerContext
    ) -> operations_pb2.ListOperationsResponse:
        with self._answering(request, context):
            page = self._engine.operations.page(parse(request, requests.PageRequest))
            return build(page, operations_pb2.ListOperationsResponse())

    def CancelOperation(
        self, request: operations_pb2.CancelOperationRequest, context: ServicerContext
    ) -> operations_pb2.CancelOperationResponse:
        with self._answering(request, context):
            operation = self._engine.operations.cancel(request.name)
            return wrap(self._revision, "operation", operation, operations_pb2.CancelOperationResponse())

    def GetStatus(self, request: pb.GetStatusRequest, context: ServicerContext) -> pb.GetStatusResponse:
        with self._answering(request, context):
            resident = self._engine.resident
            memory_error = "" if resident.settings.monitor_only else resident.index.error_message
            return build(history.status(resident), pb.GetStatusResponse(memory_error=memory_error))

    def ListEdits(self, request: pb.ListEditsRequest, context: ServicerContext) -> pb.ListEditsResponse:
        with self._answering(request, context):
            page = history.list_edits(self._engine.resident, parse(request, requests.ListEditsRequest))
            return build(page, pb.ListEditsResponse())

    def GetEdit(self, request: pb.GetEditRequest, context: ServicerContext) -> pb.GetEditResponse:
        with self._answering(request, context):
            return build(history.get_edit(self._engine.resident, request.ablation_id), pb.GetEditResponse())

    def Export(self, request: pb.ExportRequest, context: ServicerContext) -> Iterator[pb.ExportResponse]:
        with self._answering(request, context) as caller, EXPORTS.acquire_slot(context) as stream:
            snapshot = self._engine.export(parse(request, requests.ExportRequest), caller)
            revision, digest, total = snapshot.revision, snapshot.weights_digest, snapshot.total_bytes
            for path, data in stream.send(snapshot.pieces()):
                yield pb.ExportResponse(
                    revision=revision, weights_digest=digest, total_bytes=total, path=path, data=data
                )

    def Watch(self, request: pb.WatchRequest, context: ServicerContext) -> Iterator[pb.WatchResponse]:
        with self._answering(request, context):
            for event in self._engine.events.watch(request.request_id, context.is_active):
                yield build(event, pb.WatchResponse())

    @property
    def _revision(self) -> int:
        return self._engine.resident.revision.number

    def _work[Parsed: BaseModel, Built: Message](
        self,
        request: Message,
        context: ServicerContext,
        kind: type[Parsed],
        work: Callable[[Parsed, Caller], Any],
        response: Built,
    ) -> Built:
        with self._answering(request, context) as caller:
            return build(work(parse(request, kind), caller), response)

    @contextmanager
    def _answering(self, request: Message, context: ServicerContext) -> Iterator[Caller]:
        """Every call goes through here, and so through the access check."""
        with answering(request, context):
            identity = self._access.admit(request, context)
            # Some requests have no model that limits these, and a request_id is copied into each event of each Watch.
            for field in ("request_id", "ablation_id", "name"):
                if len(getattr(request, field, "")) > MAX_ID_CHARACTERS:
                    raise InvalidRequest(f"{field}: may have at most {MAX_ID_CHARACTERS} characters")
            yield Caller(context.is_active, self._engine.events.reporter(getattr(request, "request_id", "")), identity)
