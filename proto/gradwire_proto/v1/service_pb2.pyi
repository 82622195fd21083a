from gradwire_proto.v1 import gradients_pb2 as _gradients_pb2
from gradwire_proto.v1 import graph_pb2 as _graph_pb2
from gradwire_proto.v1 import program_pb2 as _program_pb2
from gradwire_proto.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REASON_UNSPECIFIED: _ClassVar[Reason]
    REASON_INVALID_ARGUMENT: _ClassVar[Reason]
    REASON_NOT_DIFFERENTIABLE: _ClassVar[Reason]
    REASON_UNSUPPORTED: _ClassVar[Reason]
    REASON_TOO_LARGE: _ClassVar[Reason]
    REASON_UNAVAILABLE: _ClassVar[Reason]
    REASON_DEADLINE_EXCEEDED: _ClassVar[Reason]
    REASON_INTERNAL: _ClassVar[Reason]
    REASON_NOT_HELD: _ClassVar[Reason]
    REASON_OUT_OF_RANGE: _ClassVar[Reason]
    REASON_FLOATING_POINT: _ClassVar[Reason]
REASON_UNSPECIFIED: Reason
REASON_INVALID_ARGUMENT: Reason
REASON_NOT_DIFFERENTIABLE: Reason
REASON_UNSUPPORTED: Reason
REASON_TOO_LARGE: Reason
REASON_UNAVAILABLE: Reason
REASON_DEADLINE_EXCEEDED: Reason
REASON_INTERNAL: Reason
REASON_NOT_HELD: Reason
REASON_OUT_OF_RANGE: Reason
REASON_FLOATING_POINT: Reason

class Call(_message.Message):
    __slots__ = ("timeout_seconds", "report_timing", "report_profile", "hold", "names", "inverse_grad", "lu_unpack_grad", "qr_grad", "reduce_grad", "fill_diagonal_grad", "solve_grad", "solve_triangular_grad", "cholesky_grad", "det_grad", "slogdet_grad", "value_and_grad", "evaluate", "eigh_grad", "svd_grad", "lu_grad", "fetch")
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REPORT_TIMING_FIELD_NUMBER: _ClassVar[int]
    REPORT_PROFILE_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    INVERSE_GRAD_FIELD_NUMBER: _ClassVar[int]
    LU_UNPACK_GRAD_FIELD_NUMBER: _ClassVar[int]
    QR_GRAD_FIELD_NUMBER: _ClassVar[int]
    REDUCE_GRAD_FIELD_NUMBER: _ClassVar[int]
    FILL_DIAGONAL_GRAD_FIELD_NUMBER: _ClassVar[int]
    SOLVE_GRAD_FIELD_NUMBER: _ClassVar[int]
    SOLVE_TRIANGULAR_GRAD_FIELD_NUMBER: _ClassVar[int]
    CHOLESKY_GRAD_FIELD_NUMBER: _ClassVar[int]
    DET_GRAD_FIELD_NUMBER: _ClassVar[int]
    SLOGDET_GRAD_FIELD_NUMBER: _ClassVar[int]
    VALUE_AND_GRAD_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_FIELD_NUMBER: _ClassVar[int]
    EIGH_GRAD_FIELD_NUMBER: _ClassVar[int]
    SVD_GRAD_FIELD_NUMBER: _ClassVar[int]
    LU_GRAD_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    timeout_seconds: float
    report_timing: bool
    report_profile: bool
    hold: _containers.RepeatedScalarFieldContainer[int]
    names: Names
    inverse_grad: _gradients_pb2.InverseGrad
    lu_unpack_grad: _gradients_pb2.LuUnpackGrad
    qr_grad: _gradients_pb2.QrGrad
    reduce_grad: _gradients_pb2.ReduceGrad
    fill_diagonal_grad: _gradients_pb2.FillDiagonalGrad
    solve_grad: _gradients_pb2.SolveGrad
    solve_triangular_grad: _gradients_pb2.SolveTriangularGrad
    cholesky_grad: _gradients_pb2.CholeskyGrad
    det_grad: _gradients_pb2.DetGrad
    slogdet_grad: _gradients_pb2.SlogdetGrad
    value_and_grad: _program_pb2.ValueAndGrad
    evaluate: _program_pb2.Evaluate
    eigh_grad: _gradients_pb2.EighGrad
    svd_grad: _gradients_pb2.SvdGrad
    lu_grad: _gradients_pb2.LuGrad
    fetch: _program_pb2.Fetch
    def __init__(self, timeout_seconds: _Optional[float] = ..., report_timing: bool = ..., report_profile: bool = ..., hold: _Optional[_Iterable[int]] = ..., names: _Optional[_Union[Names, _Mapping]] = ..., inverse_grad: _Optional[_Union[_gradients_pb2.InverseGrad, _Mapping]] = ..., lu_unpack_grad: _Optional[_Union[_gradients_pb2.LuUnpackGrad, _Mapping]] = ..., qr_grad: _Optional[_Union[_gradients_pb2.QrGrad, _Mapping]] = ..., reduce_grad: _Optional[_Union[_gradients_pb2.ReduceGrad, _Mapping]] = ..., fill_diagonal_grad: _Optional[_Union[_gradients_pb2.FillDiagonalGrad, _Mapping]] = ..., solve_grad: _Optional[_Union[_gradients_pb2.SolveGrad, _Mapping]] = ..., solve_triangular_grad: _Optional[_Union[_gradients_pb2.SolveTriangularGrad, _Mapping]] = ..., cholesky_grad: _Optional[_Union[_gradients_pb2.CholeskyGrad, _Mapping]] = ..., det_grad: _Optional[_Union[_gradients_pb2.DetGrad, _Mapping]] = ..., slogdet_grad: _Optional[_Union[_gradients_pb2.SlogdetGrad, _Mapping]] = ..., value_and_grad: _Optional[_Union[_program_pb2.ValueAndGrad, _Mapping]] = ..., evaluate: _Optional[_Union[_program_pb2.Evaluate, _Mapping]] = ..., eigh_grad: _Optional[_Union[_gradients_pb2.EighGrad, _Mapping]] = ..., svd_grad: _Optional[_Union[_gradients_pb2.SvdGrad, _Mapping]] = ..., lu_grad: _Optional[_Union[_gradients_pb2.LuGrad, _Mapping]] = ..., fetch: _Optional[_Union[_program_pb2.Fetch, _Mapping]] = ...) -> None: ...

class Names(_message.Message):
    __slots__ = ("name", "reads", "releases", "server_id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    READS_FIELD_NUMBER: _ClassVar[int]
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    SERVER_ID_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    reads: _containers.RepeatedScalarFieldContainer[bytes]
    releases: _containers.RepeatedCompositeFieldContainer[ReleasedResults]
    server_id: bytes
    def __init__(self, name: _Optional[bytes] = ..., reads: _Optional[_Iterable[bytes]] = ..., releases: _Optional[_Iterable[_Union[ReleasedResults, _Mapping]]] = ..., server_id: _Optional[bytes] = ...) -> None: ...

class ReleasedResults(_message.Message):
    __slots__ = ("name", "positions")
    NAME_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    positions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[bytes] = ..., positions: _Optional[_Iterable[int]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("tensors", "error", "timing", "profile", "notice")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    error: Error
    timing: Timing
    profile: Profile
    notice: Notice
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., profile: _Optional[_Union[Profile, _Mapping]] = ..., notice: _Optional[_Union[Notice, _Mapping]] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("message", "step")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    message: str
    step: int
    def __init__(self, message: _Optional[str] = ..., step: _Optional[int] = ...) -> None: ...

class Profile(_message.Message):
    __slots__ = ("compile_seconds", "setup_seconds", "peak_bytes", "kernels")
    COMPILE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SETUP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    compile_seconds: float
    setup_seconds: float
    peak_bytes: int
    kernels: _containers.RepeatedCompositeFieldContainer[KernelTime]
    def __init__(self, compile_seconds: _Optional[float] = ..., setup_seconds: _Optional[float] = ..., peak_bytes: _Optional[int] = ..., kernels: _Optional[_Iterable[_Union[KernelTime, _Mapping]]] = ...) -> None: ...

class KernelTime(_message.Message):
    __slots__ = ("seconds", "steps", "ops")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    steps: _containers.RepeatedScalarFieldContainer[int]
    ops: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, seconds: _Optional[float] = ..., steps: _Optional[_Iterable[int]] = ..., ops: _Optional[_Iterable[str]] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("queue_seconds", "compute_seconds", "batch_calls")
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BATCH_CALLS_FIELD_NUMBER: _ClassVar[int]
    queue_seconds: float
    compute_seconds: float
    batch_calls: int
    def __init__(self, queue_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ..., batch_calls: _Optional[int] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("reason", "message", "step", "cache_keys", "fault", "server_id")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    CACHE_KEYS_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    SERVER_ID_FIELD_NUMBER: _ClassVar[int]
    reason: Reason
    message: str
    step: int
    cache_keys: _containers.RepeatedScalarFieldContainer[bytes]
    fault: str
    server_id: bytes
    def __init__(self, reason: _Optional[_Union[Reason, str]] = ..., message: _Optional[str] = ..., step: _Optional[int] = ..., cache_keys: _Optional[_Iterable[bytes]] = ..., fault: _Optional[str] = ..., server_id: _Optional[bytes] = ...) -> None: ...

class ComputeRequest(_message.Message):
    __slots__ = ("calls", "shared_memory")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[Call]
    shared_memory: SharedMemory
    def __init__(self, calls: _Optional[_Iterable[_Union[Call, _Mapping]]] = ..., shared_memory: _Optional[_Union[SharedMemory, _Mapping]] = ...) -> None: ...

class SharedMemory(_message.Message):
    __slots__ = ("process", "descriptor", "secret")
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    process: int
    descriptor: int
    secret: bytes
    def __init__(self, process: _Optional[int] = ..., descriptor: _Optional[int] = ..., secret: _Optional[bytes] = ...) -> None: ...

class ComputeResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[Result]
    def __init__(self, results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ...) -> None: ...

class ComputeStreamRequest(_message.Message):
    __slots__ = ("calls", "shared_memory")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[Call]
    shared_memory: SharedMemory
    def __init__(self, calls: _Optional[_Iterable[_Union[Call, _Mapping]]] = ..., shared_memory: _Optional[_Union[SharedMemory, _Mapping]] = ...) -> None: ...

class ComputeStreamResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[Result]
    def __init__(self, results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ...) -> None: ...

class ComputeLargeRequest(_message.Message):
    __slots__ = ("chunk", "call")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    call: Call
    def __init__(self, chunk: _Optional[bytes] = ..., call: _Optional[_Union[Call, _Mapping]] = ...) -> None: ...

class ComputeLargeResponse(_message.Message):
    __slots__ = ("chunk", "grant", "result", "progress")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    GRANT_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    grant: Grant
    result: Result
    progress: Progress
    def __init__(self, chunk: _Optional[bytes] = ..., grant: _Optional[_Union[Grant, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("held_keys",)
    HELD_KEYS_FIELD_NUMBER: _ClassVar[int]
    held_keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, held_keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("cache_keys", "linger", "results")
    CACHE_KEYS_FIELD_NUMBER: _ClassVar[int]
    LINGER_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    cache_keys: _containers.RepeatedScalarFieldContainer[bytes]
    linger: bool
    results: _containers.RepeatedCompositeFieldContainer[ReleasedResults]
    def __init__(self, cache_keys: _Optional[_Iterable[bytes]] = ..., linger: bool = ..., results: _Optional[_Iterable[_Union[ReleasedResults, _Mapping]]] = ...) -> None: ...

class KeepRequest(_message.Message):
    __slots__ = ("cache_keys", "names")
    CACHE_KEYS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    cache_keys: _containers.RepeatedScalarFieldContainer[bytes]
    names: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, cache_keys: _Optional[_Iterable[bytes]] = ..., names: _Optional[_Iterable[bytes]] = ...) -> None: ...

class KeepResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ("server_id",)
    SERVER_ID_FIELD_NUMBER: _ClassVar[int]
    server_id: bytes
    def __init__(self, server_id: _Optional[bytes] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("version", "device", "device_name", "ops", "reductions", "limits", "graph_ops", "usage", "host_key", "server_id")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    REDUCTIONS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_OPS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    HOST_KEY_FIELD_NUMBER: _ClassVar[int]
    SERVER_ID_FIELD_NUMBER: _ClassVar[int]
    version: str
    device: str
    device_name: str
    ops: _containers.RepeatedCompositeFieldContainer[OpInfo]
    reductions: _containers.RepeatedCompositeFieldContainer[OpInfo]
    limits: Limits
    graph_ops: _containers.RepeatedCompositeFieldContainer[_graph_pb2.GraphOpInfo]
    usage: Usage
    host_key: bytes
    server_id: bytes
    def __init__(self, version: _Optional[str] = ..., device: _Optional[str] = ..., device_name: _Optional[str] = ..., ops: _Optional[_Iterable[_Union[OpInfo, _Mapping]]] = ..., reductions: _Optional[_Iterable[_Union[OpInfo, _Mapping]]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., graph_ops: _Optional[_Iterable[_Union[_graph_pb2.GraphOpInfo, _Mapping]]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., host_key: _Optional[bytes] = ..., server_id: _Optional[bytes] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("load", "held_bytes", "held_evictions", "program_bytes", "program_evictions", "compiles", "program_hits", "disk_hits")
    LOAD_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    HELD_EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_BYTES_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    COMPILES_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_HITS_FIELD_NUMBER: _ClassVar[int]
    DISK_HITS_FIELD_NUMBER: _ClassVar[int]
    load: float
    held_bytes: int
    held_evictions: int
    program_bytes: int
    program_evictions: int
    compiles: int
    program_hits: int
    disk_hits: int
    def __init__(self, load: _Optional[float] = ..., held_bytes: _Optional[int] = ..., held_evictions: _Optional[int] = ..., program_bytes: _Optional[int] = ..., program_evictions: _Optional[int] = ..., compiles: _Optional[int] = ..., program_hits: _Optional[int] = ..., disk_hits: _Optional[int] = ...) -> None: ...

class OpInfo(_message.Message):
    __slots__ = ("name", "dtypes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPES_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtypes: _containers.RepeatedScalarFieldContainer[_tensor_pb2.Dtype]
    def __init__(self, name: _Optional[str] = ..., dtypes: _Optional[_Iterable[_Union[_tensor_pb2.Dtype, str]]] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_rank", "max_message_bytes", "max_call_bytes", "max_queued_bytes", "max_call_work", "max_calls_per_message", "max_program_steps", "max_held_bytes")
    MAX_RANK_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_CALL_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_CALL_WORK_FIELD_NUMBER: _ClassVar[int]
    MAX_CALLS_PER_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    MAX_PROGRAM_STEPS_FIELD_NUMBER: _ClassVar[int]
    MAX_HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    max_rank: int
    max_message_bytes: int
    max_call_bytes: int
    max_queued_bytes: int
    max_call_work: int
    max_calls_per_message: int
    max_program_steps: int
    max_held_bytes: int
    def __init__(self, max_rank: _Optional[int] = ..., max_message_bytes: _Optional[int] = ..., max_call_bytes: _Optional[int] = ..., max_queued_bytes: _Optional[int] = ..., max_call_work: _Optional[int] = ..., max_calls_per_message: _Optional[int] = ..., max_program_steps: _Optional[int] = ..., max_held_bytes: _Optional[int] = ...) -> None: ...
