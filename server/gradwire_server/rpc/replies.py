"""Results and descriptions, as messages."""

from collections.abc import Mapping, Sequence

from gradwire_graph import loss
from gradwire_graph.ops.gradients import GRADIENTS, KINDS
from gradwire_graph.wire import calls
from gradwire_graph.wire.attributes import describe_ops
from gradwire_graph.wire.held_results import FETCH
from gradwire_proto import __version__, codec, dtypes, framing
from gradwire_proto.dtypes import Contents, DType
from gradwire_proto.errors import GradwireError
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.admission.received import Received
from gradwire_server.backends.base import Backend, Program
from gradwire_server.backends.stopwatch import Stopwatch
from gradwire_server.engine.compiled import LossPlan
from gradwire_server.engine.job import Job

RECEIVING = pb.ComputeLargeResponse(progress=pb.Progress()).SerializeToString()

_RESULTS = pb.ComputeResponse.RESULTS_FIELD_NUMBER
# These keep a profile under a megabyte.
_MAX_KERNELS, _MAX_KERNEL_STEPS = 2000, 24


def reply(accepted: Sequence[Received], jobs: Sequence[Job], refused: Mapping[int, GradwireError]) -> bytes:
    """A ComputeResponse. The calls that were refused are given by their index, and the others in order."""
    pieces: list[Contents] = []
    finished = zip(accepted, jobs, strict=True)
    for index in range(len(accepted) + len(refused)):
        if index in refused:
            pieces.append(framing.embed(_RESULTS, pb.Result(error=codec.write_error(refused[index]))))
            continue
        call, job = next(finished)
        if not job.results or job.notice or call.form.timed or call.form.profiled:
            pieces.append(framing.embed(_RESULTS, _result(call, job, chunked=bool(call.destinations))))
        elif call.destinations:
            pieces.append(calls.shared_reply(call.sent))
        elif len(job.results) == 1:
            pieces += calls.result_header(call.sent), job.results[0]
        else:
            for header_and_contents in zip(calls.result_headers(call.sent), job.results, strict=True):
                pieces += header_and_contents
    return b"".join(pieces)


def grant(held_keys: Sequence[bytes]) -> bytes:
    return pb.ComputeLargeResponse(grant=pb.Grant(held_keys=held_keys)).SerializeToString()


def streamed_result(call: Received, job: Job) -> bytes:
    return pb.ComputeLargeResponse(result=_result(call, job, chunked=True)).SerializeToString()


def streamed_error(error: GradwireError) -> bytes:
    return pb.ComputeLargeResponse(result=pb.Result(error=codec.write_error(error))).SerializeToString()


def description(backend: Backend, limits: pb.Limits, host_key: bytes, server_id: bytes) -> bytes:
    return pb.DescribeResponse(
        version=__version__,
        device=backend.device,
        device_name=backend.name,
        ops=_op_infos(
            {name: rule.dtypes for name, rule in GRADIENTS.items()}
            | {loss.OP: dtypes.INEXACT, loss.EVALUATE: dtypes.ALL, FETCH: dtypes.ALL}
        ),
        reductions=_op_infos(KINDS),
        limits=limits,
        graph_ops=describe_ops(),
        host_key=host_key,
        server_id=server_id,
    ).SerializeToString()


def _result(call: Received, job: Job, *, chunked: bool) -> pb.Result:
    if job.error:
        return pb.Result(error=codec.write_error(job.error))
    result = pb.Result(tensors=map(codec.write_spec, call.sent.results))
    for tensor, contents in zip(result.tensors, job.results, strict=True):
        if chunked:
            tensor.chunked = True
        else:
            tensor.data = bytes(contents)
    if job.notice:
        result.notice.message, result.notice.step = job.notice
    if call.form.timed and job.batch_calls:
        result.timing.queue_seconds = job.started - job.created
        result.timing.compute_seconds = job.ended - job.started
        result.timing.batch_calls = job.batch_calls
    if job.stopwatch and isinstance(job.plan, LossPlan) and job.compiled:
        result.profile.CopyFrom(_profile(job.plan, job.compiled.program, job.stopwatch, call.compile_seconds))
    return result


def _profile(plan: LossPlan, program: Program, stopwatch: Stopwatch, compile_seconds: float) -> pb.Profile:
    profile = pb.Profile(compile_seconds=compile_seconds, setup_seconds=stopwatch.setup_seconds)
    profile.peak_bytes = plan.input_bytes + plan.result_bytes + program.peak_bytes
    for origins, seconds in stopwatch.costliest(_MAX_KERNELS):
        steps = sorted(origin for origin in origins if 0 <= origin < len(plan.step_names))[:_MAX_KERNEL_STEPS]
        profile.kernels.add(seconds=seconds, steps=[n + 1 for n in steps], ops=[plan.step_names[n] for n in steps])
    return profile


def _op_infos(ops: Mapping[str, tuple[DType, ...]]) -> list[pb.OpInfo]:
    return [pb.OpInfo(name=name, dtypes=[codec.DTYPE_CODES[each] for each in taken]) for name, taken in ops.items()]
