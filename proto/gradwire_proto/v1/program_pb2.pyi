from gradwire_proto.v1 import gradients_pb2 as _gradients_pb2
from gradwire_proto.v1 import graph_pb2 as _graph_pb2
from gradwire_proto.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Guards(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    GUARDS_UNSPECIFIED: _ClassVar[Guards]
    GUARDS_ON: _ClassVar[Guards]
    GUARDS_STRICT: _ClassVar[Guards]

class Function(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FUNCTION_UNSPECIFIED: _ClassVar[Function]
    FUNCTION_ADD: _ClassVar[Function]
    FUNCTION_SUBTRACT: _ClassVar[Function]
    FUNCTION_MULTIPLY: _ClassVar[Function]
    FUNCTION_DIVIDE: _ClassVar[Function]
    FUNCTION_POWER: _ClassVar[Function]
    FUNCTION_NEGATIVE: _ClassVar[Function]
    FUNCTION_EXP: _ClassVar[Function]
    FUNCTION_EXPM1: _ClassVar[Function]
    FUNCTION_LOG: _ClassVar[Function]
    FUNCTION_LOG1P: _ClassVar[Function]
    FUNCTION_SQRT: _ClassVar[Function]
    FUNCTION_SQUARE: _ClassVar[Function]
    FUNCTION_ABSOLUTE: _ClassVar[Function]
    FUNCTION_SIGN: _ClassVar[Function]
    FUNCTION_TANH: _ClassVar[Function]
    FUNCTION_SIN: _ClassVar[Function]
    FUNCTION_COS: _ClassVar[Function]
    FUNCTION_MAXIMUM: _ClassVar[Function]
    FUNCTION_MINIMUM: _ClassVar[Function]
    FUNCTION_EQUAL: _ClassVar[Function]
    FUNCTION_NOT_EQUAL: _ClassVar[Function]
    FUNCTION_LESS: _ClassVar[Function]
    FUNCTION_LESS_EQUAL: _ClassVar[Function]
    FUNCTION_GREATER: _ClassVar[Function]
    FUNCTION_GREATER_EQUAL: _ClassVar[Function]
    FUNCTION_LOGICAL_AND: _ClassVar[Function]
    FUNCTION_LOGICAL_OR: _ClassVar[Function]
    FUNCTION_LOGICAL_NOT: _ClassVar[Function]
    FUNCTION_ISNAN: _ClassVar[Function]
    FUNCTION_ISFINITE: _ClassVar[Function]
    FUNCTION_WHERE: _ClassVar[Function]
    FUNCTION_CONJUGATE: _ClassVar[Function]
    FUNCTION_REAL: _ClassVar[Function]
    FUNCTION_IMAG: _ClassVar[Function]
GUARDS_UNSPECIFIED: Guards
GUARDS_ON: Guards
GUARDS_STRICT: Guards
FUNCTION_UNSPECIFIED: Function
FUNCTION_ADD: Function
FUNCTION_SUBTRACT: Function
FUNCTION_MULTIPLY: Function
FUNCTION_DIVIDE: Function
FUNCTION_POWER: Function
FUNCTION_NEGATIVE: Function
FUNCTION_EXP: Function
FUNCTION_EXPM1: Function
FUNCTION_LOG: Function
FUNCTION_LOG1P: Function
FUNCTION_SQRT: Function
FUNCTION_SQUARE: Function
FUNCTION_ABSOLUTE: Function
FUNCTION_SIGN: Function
FUNCTION_TANH: Function
FUNCTION_SIN: Function
FUNCTION_COS: Function
FUNCTION_MAXIMUM: Function
FUNCTION_MINIMUM: Function
FUNCTION_EQUAL: Function
FUNCTION_NOT_EQUAL: Function
FUNCTION_LESS: Function
FUNCTION_LESS_EQUAL: Function
FUNCTION_GREATER: Function
FUNCTION_GREATER_EQUAL: Function
FUNCTION_LOGICAL_AND: Function
FUNCTION_LOGICAL_OR: Function
FUNCTION_LOGICAL_NOT: Function
FUNCTION_ISNAN: Function
FUNCTION_ISFINITE: Function
FUNCTION_WHERE: Function
FUNCTION_CONJUGATE: Function
FUNCTION_REAL: Function
FUNCTION_IMAG: Function

class ValueAndGrad(_message.Message):
    __slots__ = ("inputs", "steps", "loss", "wrt", "graph", "encoded_graph", "graph_digest", "guards")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    WRT_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    ENCODED_GRAPH_FIELD_NUMBER: _ClassVar[int]
    GRAPH_DIGEST_FIELD_NUMBER: _ClassVar[int]
    GUARDS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    loss: int
    wrt: _containers.RepeatedScalarFieldContainer[int]
    graph: _graph_pb2.Graph
    encoded_graph: bytes
    graph_digest: bytes
    guards: Guards
    def __init__(self, inputs: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., loss: _Optional[int] = ..., wrt: _Optional[_Iterable[int]] = ..., graph: _Optional[_Union[_graph_pb2.Graph, _Mapping]] = ..., encoded_graph: _Optional[bytes] = ..., graph_digest: _Optional[bytes] = ..., guards: _Optional[_Union[Guards, str]] = ...) -> None: ...

class Evaluate(_message.Message):
    __slots__ = ("inputs", "graph", "encoded_graph", "graph_digest", "guards")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    ENCODED_GRAPH_FIELD_NUMBER: _ClassVar[int]
    GRAPH_DIGEST_FIELD_NUMBER: _ClassVar[int]
    GUARDS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    graph: _graph_pb2.Graph
    encoded_graph: bytes
    graph_digest: bytes
    guards: Guards
    def __init__(self, inputs: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., graph: _Optional[_Union[_graph_pb2.Graph, _Mapping]] = ..., encoded_graph: _Optional[bytes] = ..., graph_digest: _Optional[bytes] = ..., guards: _Optional[_Union[Guards, str]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("arguments", "elementwise", "cast", "broadcast", "reshape", "transpose", "slice", "concatenate", "band", "matmul", "reduce", "inverse", "qr", "lu_unpack", "fill_diagonal", "solve", "solve_triangular", "cholesky", "det", "slogdet")
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    ELEMENTWISE_FIELD_NUMBER: _ClassVar[int]
    CAST_FIELD_NUMBER: _ClassVar[int]
    BROADCAST_FIELD_NUMBER: _ClassVar[int]
    RESHAPE_FIELD_NUMBER: _ClassVar[int]
    TRANSPOSE_FIELD_NUMBER: _ClassVar[int]
    SLICE_FIELD_NUMBER: _ClassVar[int]
    CONCATENATE_FIELD_NUMBER: _ClassVar[int]
    BAND_FIELD_NUMBER: _ClassVar[int]
    MATMUL_FIELD_NUMBER: _ClassVar[int]
    REDUCE_FIELD_NUMBER: _ClassVar[int]
    INVERSE_FIELD_NUMBER: _ClassVar[int]
    QR_FIELD_NUMBER: _ClassVar[int]
    LU_UNPACK_FIELD_NUMBER: _ClassVar[int]
    FILL_DIAGONAL_FIELD_NUMBER: _ClassVar[int]
    SOLVE_FIELD_NUMBER: _ClassVar[int]
    SOLVE_TRIANGULAR_FIELD_NUMBER: _ClassVar[int]
    CHOLESKY_FIELD_NUMBER: _ClassVar[int]
    DET_FIELD_NUMBER: _ClassVar[int]
    SLOGDET_FIELD_NUMBER: _ClassVar[int]
    arguments: _containers.RepeatedScalarFieldContainer[int]
    elementwise: Elementwise
    cast: Cast
    broadcast: Dims
    reshape: Dims
    transpose: Transpose
    slice: Slice
    concatenate: Concatenate
    band: Band
    matmul: NoOptions
    reduce: Reduce
    inverse: NoOptions
    qr: Qr
    lu_unpack: NoOptions
    fill_diagonal: FillDiagonal
    solve: NoOptions
    solve_triangular: SolveTriangular
    cholesky: NoOptions
    det: NoOptions
    slogdet: NoOptions
    def __init__(self, arguments: _Optional[_Iterable[int]] = ..., elementwise: _Optional[_Union[Elementwise, _Mapping]] = ..., cast: _Optional[_Union[Cast, _Mapping]] = ..., broadcast: _Optional[_Union[Dims, _Mapping]] = ..., reshape: _Optional[_Union[Dims, _Mapping]] = ..., transpose: _Optional[_Union[Transpose, _Mapping]] = ..., slice: _Optional[_Union[Slice, _Mapping]] = ..., concatenate: _Optional[_Union[Concatenate, _Mapping]] = ..., band: _Optional[_Union[Band, _Mapping]] = ..., matmul: _Optional[_Union[NoOptions, _Mapping]] = ..., reduce: _Optional[_Union[Reduce, _Mapping]] = ..., inverse: _Optional[_Union[NoOptions, _Mapping]] = ..., qr: _Optional[_Union[Qr, _Mapping]] = ..., lu_unpack: _Optional[_Union[NoOptions, _Mapping]] = ..., fill_diagonal: _Optional[_Union[FillDiagonal, _Mapping]] = ..., solve: _Optional[_Union[NoOptions, _Mapping]] = ..., solve_triangular: _Optional[_Union[SolveTriangular, _Mapping]] = ..., cholesky: _Optional[_Union[NoOptions, _Mapping]] = ..., det: _Optional[_Union[NoOptions, _Mapping]] = ..., slogdet: _Optional[_Union[NoOptions, _Mapping]] = ...) -> None: ...

class NoOptions(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Elementwise(_message.Message):
    __slots__ = ("function",)
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    function: Function
    def __init__(self, function: _Optional[_Union[Function, str]] = ...) -> None: ...

class Cast(_message.Message):
    __slots__ = ("dtype",)
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    dtype: _tensor_pb2.Dtype
    def __init__(self, dtype: _Optional[_Union[_tensor_pb2.Dtype, str]] = ...) -> None: ...

class Dims(_message.Message):
    __slots__ = ("dims",)
    DIMS_FIELD_NUMBER: _ClassVar[int]
    dims: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dims: _Optional[_Iterable[int]] = ...) -> None: ...

class Transpose(_message.Message):
    __slots__ = ("axes",)
    AXES_FIELD_NUMBER: _ClassVar[int]
    axes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, axes: _Optional[_Iterable[int]] = ...) -> None: ...

class Slice(_message.Message):
    __slots__ = ("starts", "steps", "dims")
    STARTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    starts: _containers.RepeatedScalarFieldContainer[int]
    steps: _containers.RepeatedScalarFieldContainer[int]
    dims: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, starts: _Optional[_Iterable[int]] = ..., steps: _Optional[_Iterable[int]] = ..., dims: _Optional[_Iterable[int]] = ...) -> None: ...

class Concatenate(_message.Message):
    __slots__ = ("axis",)
    AXIS_FIELD_NUMBER: _ClassVar[int]
    axis: int
    def __init__(self, axis: _Optional[int] = ...) -> None: ...

class Band(_message.Message):
    __slots__ = ("rows", "columns", "first", "last")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    rows: int
    columns: int
    first: int
    last: int
    def __init__(self, rows: _Optional[int] = ..., columns: _Optional[int] = ..., first: _Optional[int] = ..., last: _Optional[int] = ...) -> None: ...

class Reduce(_message.Message):
    __slots__ = ("kind", "axes")
    KIND_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    kind: _gradients_pb2.Reduction
    axes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, kind: _Optional[_Union[_gradients_pb2.Reduction, str]] = ..., axes: _Optional[_Iterable[int]] = ...) -> None: ...

class Qr(_message.Message):
    __slots__ = ("complete",)
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    complete: bool
    def __init__(self, complete: bool = ...) -> None: ...

class FillDiagonal(_message.Message):
    __slots__ = ("offset", "wrap", "batch_dims")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    WRAP_FIELD_NUMBER: _ClassVar[int]
    BATCH_DIMS_FIELD_NUMBER: _ClassVar[int]
    offset: int
    wrap: bool
    batch_dims: int
    def __init__(self, offset: _Optional[int] = ..., wrap: bool = ..., batch_dims: _Optional[int] = ...) -> None: ...

class SolveTriangular(_message.Message):
    __slots__ = ("lower",)
    LOWER_FIELD_NUMBER: _ClassVar[int]
    lower: bool
    def __init__(self, lower: bool = ...) -> None: ...
