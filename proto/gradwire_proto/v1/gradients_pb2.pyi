from gradwire_proto.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Reduction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REDUCTION_UNSPECIFIED: _ClassVar[Reduction]
    REDUCTION_SUM: _ClassVar[Reduction]
    REDUCTION_MEAN: _ClassVar[Reduction]
    REDUCTION_NANSUM: _ClassVar[Reduction]
    REDUCTION_NANMEAN: _ClassVar[Reduction]
    REDUCTION_MAX: _ClassVar[Reduction]
    REDUCTION_MIN: _ClassVar[Reduction]
    REDUCTION_AMAX: _ClassVar[Reduction]
    REDUCTION_AMIN: _ClassVar[Reduction]
    REDUCTION_PROD: _ClassVar[Reduction]
    REDUCTION_FROBENIUS_NORM: _ClassVar[Reduction]
    REDUCTION_LOGSUMEXP: _ClassVar[Reduction]
REDUCTION_UNSPECIFIED: Reduction
REDUCTION_SUM: Reduction
REDUCTION_MEAN: Reduction
REDUCTION_NANSUM: Reduction
REDUCTION_NANMEAN: Reduction
REDUCTION_MAX: Reduction
REDUCTION_MIN: Reduction
REDUCTION_AMAX: Reduction
REDUCTION_AMIN: Reduction
REDUCTION_PROD: Reduction
REDUCTION_FROBENIUS_NORM: Reduction
REDUCTION_LOGSUMEXP: Reduction

class InverseGrad(_message.Message):
    __slots__ = ("out", "out_grad")
    OUT_FIELD_NUMBER: _ClassVar[int]
    OUT_GRAD_FIELD_NUMBER: _ClassVar[int]
    out: _tensor_pb2.Tensor
    out_grad: _tensor_pb2.Tensor
    def __init__(self, out: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., out_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class LuUnpackGrad(_message.Message):
    __slots__ = ("l_grad", "u_grad", "x")
    L_GRAD_FIELD_NUMBER: _ClassVar[int]
    U_GRAD_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    l_grad: _tensor_pb2.Tensor
    u_grad: _tensor_pb2.Tensor
    x: _tensor_pb2.Tensor
    def __init__(self, l_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., u_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class QrGrad(_message.Message):
    __slots__ = ("q", "r", "q_grad", "r_grad", "x")
    Q_FIELD_NUMBER: _ClassVar[int]
    R_FIELD_NUMBER: _ClassVar[int]
    Q_GRAD_FIELD_NUMBER: _ClassVar[int]
    R_GRAD_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    q: _tensor_pb2.Tensor
    r: _tensor_pb2.Tensor
    q_grad: _tensor_pb2.Tensor
    r_grad: _tensor_pb2.Tensor
    x: _tensor_pb2.Tensor
    def __init__(self, q: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., r: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., q_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., r_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class ReduceGrad(_message.Message):
    __slots__ = ("kind", "x", "out_grad", "axes")
    KIND_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    OUT_GRAD_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    kind: Reduction
    x: _tensor_pb2.Tensor
    out_grad: _tensor_pb2.Tensor
    axes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, kind: _Optional[_Union[Reduction, str]] = ..., x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., out_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., axes: _Optional[_Iterable[int]] = ...) -> None: ...

class FillDiagonalGrad(_message.Message):
    __slots__ = ("out_grad", "offset", "wrap", "batch_dims")
    OUT_GRAD_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    WRAP_FIELD_NUMBER: _ClassVar[int]
    BATCH_DIMS_FIELD_NUMBER: _ClassVar[int]
    out_grad: _tensor_pb2.Tensor
    offset: int
    wrap: bool
    batch_dims: int
    def __init__(self, out_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., offset: _Optional[int] = ..., wrap: bool = ..., batch_dims: _Optional[int] = ...) -> None: ...

class SolveGrad(_message.Message):
    __slots__ = ("a", "out", "out_grad")
    A_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    OUT_GRAD_FIELD_NUMBER: _ClassVar[int]
    a: _tensor_pb2.Tensor
    out: _tensor_pb2.Tensor
    out_grad: _tensor_pb2.Tensor
    def __init__(self, a: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., out: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., out_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class SolveTriangularGrad(_message.Message):
    __slots__ = ("a", "out", "out_grad", "lower")
    A_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    OUT_GRAD_FIELD_NUMBER: _ClassVar[int]
    LOWER_FIELD_NUMBER: _ClassVar[int]
    a: _tensor_pb2.Tensor
    out: _tensor_pb2.Tensor
    out_grad: _tensor_pb2.Tensor
    lower: bool
    def __init__(self, a: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., out: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., out_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., lower: bool = ...) -> None: ...

class CholeskyGrad(_message.Message):
    __slots__ = ("out", "out_grad")
    OUT_FIELD_NUMBER: _ClassVar[int]
    OUT_GRAD_FIELD_NUMBER: _ClassVar[int]
    out: _tensor_pb2.Tensor
    out_grad: _tensor_pb2.Tensor
    def __init__(self, out: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., out_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class DetGrad(_message.Message):
    __slots__ = ("x", "out_grad")
    X_FIELD_NUMBER: _ClassVar[int]
    OUT_GRAD_FIELD_NUMBER: _ClassVar[int]
    x: _tensor_pb2.Tensor
    out_grad: _tensor_pb2.Tensor
    def __init__(self, x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., out_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class SlogdetGrad(_message.Message):
    __slots__ = ("x", "sign_grad", "logabsdet_grad")
    X_FIELD_NUMBER: _ClassVar[int]
    SIGN_GRAD_FIELD_NUMBER: _ClassVar[int]
    LOGABSDET_GRAD_FIELD_NUMBER: _ClassVar[int]
    x: _tensor_pb2.Tensor
    sign_grad: _tensor_pb2.Tensor
    logabsdet_grad: _tensor_pb2.Tensor
    def __init__(self, x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., sign_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., logabsdet_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class EighGrad(_message.Message):
    __slots__ = ("w", "v", "w_grad", "v_grad")
    W_FIELD_NUMBER: _ClassVar[int]
    V_FIELD_NUMBER: _ClassVar[int]
    W_GRAD_FIELD_NUMBER: _ClassVar[int]
    V_GRAD_FIELD_NUMBER: _ClassVar[int]
    w: _tensor_pb2.Tensor
    v: _tensor_pb2.Tensor
    w_grad: _tensor_pb2.Tensor
    v_grad: _tensor_pb2.Tensor
    def __init__(self, w: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., v: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., w_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., v_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class SvdGrad(_message.Message):
    __slots__ = ("u", "s", "vh", "u_grad", "s_grad", "vh_grad")
    U_FIELD_NUMBER: _ClassVar[int]
    S_FIELD_NUMBER: _ClassVar[int]
    VH_FIELD_NUMBER: _ClassVar[int]
    U_GRAD_FIELD_NUMBER: _ClassVar[int]
    S_GRAD_FIELD_NUMBER: _ClassVar[int]
    VH_GRAD_FIELD_NUMBER: _ClassVar[int]
    u: _tensor_pb2.Tensor
    s: _tensor_pb2.Tensor
    vh: _tensor_pb2.Tensor
    u_grad: _tensor_pb2.Tensor
    s_grad: _tensor_pb2.Tensor
    vh_grad: _tensor_pb2.Tensor
    def __init__(self, u: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., s: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., vh: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., u_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., s_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., vh_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class LuGrad(_message.Message):
    __slots__ = ("p", "l", "u", "l_grad", "u_grad")
    P_FIELD_NUMBER: _ClassVar[int]
    L_FIELD_NUMBER: _ClassVar[int]
    U_FIELD_NUMBER: _ClassVar[int]
    L_GRAD_FIELD_NUMBER: _ClassVar[int]
    U_GRAD_FIELD_NUMBER: _ClassVar[int]
    p: _tensor_pb2.Tensor
    l: _tensor_pb2.Tensor
    u: _tensor_pb2.Tensor
    l_grad: _tensor_pb2.Tensor
    u_grad: _tensor_pb2.Tensor
    def __init__(self, p: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., l: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., u: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., l_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., u_grad: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
