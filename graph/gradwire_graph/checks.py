"""The checks of shapes and dtypes that ops share. Client and server run the same, so they refuse in the same words."""

import math

from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType
from gradwire_proto.errors import InvalidArgumentError, TooLargeError
from gradwire_proto.spec import Spec

Shape = tuple[int, ...]

MAX_RANK = 32
MAX_ELEMENTS = 2**48
_MAX_BLAS_SIZE = 2**31 - 1


def shape_error(message: str) -> InvalidArgumentError:
    """For shapes that NumPy would refuse too."""
    return InvalidArgumentError(message)._with_fault("shape")


def check_tensor(name: str, spec: Spec | None, *, required: bool) -> None:
    if spec is None:
        if required:
            raise InvalidArgumentError(f"{name} is missing")
        return
    if spec.dtype not in dtypes.ALL:
        raise InvalidArgumentError(
            f"{name} has dtype {spec.dtype}, which gradwire cannot send; cast it to float32 or float64"
        )
    if len(spec.shape) > MAX_RANK:
        raise TooLargeError(f"{name} has {len(spec.shape)} dimensions; the limit on rank is {MAX_RANK} (--max-rank)")
    if any(dim < 0 for dim in spec.shape):
        raise shape_error(f"{name} has shape {spec.shape}; dimensions cannot be negative")
    # An empty tensor counts too: NumPy cannot describe one whose other dimensions overflow.
    if math.prod(dim for dim in spec.shape if dim) > MAX_ELEMENTS:
        raise TooLargeError(f"{name} has shape {spec.shape}, which is too large: the limit is 2**48 elements")


def check_dtype(name: str, spec: Spec, allowed: tuple[DType, ...] = dtypes.INEXACT) -> None:
    if spec.dtype not in allowed:
        expected = ", ".join(dtype.name for dtype in allowed)
        raise InvalidArgumentError(f"{name} has dtype {spec.dtype}; cast it to one of {expected}")


def check_matrix(name: str, spec: Spec) -> None:
    check_dtype(name, spec)
    if len(spec.shape) < 2:
        raise shape_error(
            f"{name} has shape {spec.shape}; expected a matrix or a batch of them (at least 2 dimensions)"
        )


def check_square(name: str, spec: Spec) -> int:
    """Returns the matrices' order."""
    check_matrix(name, spec)
    if spec.shape[-1] != spec.shape[-2]:
        raise shape_error(f"{name} has shape {spec.shape}; expected square matrices")
    return spec.shape[-1]


def check_blas_size(name: str, spec: Spec) -> None:
    if spec.size and max(spec.shape[-2:], default=0) > _MAX_BLAS_SIZE:
        raise TooLargeError(f"{name} has shape {spec.shape}; the limit on rows and columns is {_MAX_BLAS_SIZE}")


def check_shape(name: str, spec: Spec, expected: tuple[int, ...], why: str) -> None:
    if spec.shape != expected:
        raise shape_error(f"{name} has shape {spec.shape}; expected {expected}, {why}")


def check_cotangent_dtype(
    name: str, spec: Spec, of: str, primal: Spec, allowed: tuple[DType, ...] = dtypes.INEXACT
) -> None:
    if spec.dtype in dtypes.COMPLEX and primal.dtype not in dtypes.COMPLEX:
        raise InvalidArgumentError(
            f"{name} has dtype {spec.dtype} but {of} is {primal.dtype}; a real input takes no complex cotangent"
        )
    check_dtype(name, spec, allowed)


def check_cotangent(name: str, spec: Spec | None, of: str, primal: Spec) -> None:
    if spec is not None:
        check_cotangent_dtype(name, spec, of, primal)
        check_shape(name, spec, primal.shape, f"the shape of {of}")


def check_one_dtype(first: Spec, *others: Spec) -> DType:
    for other in others:
        if other.dtype != first.dtype:
            raise InvalidArgumentError(f"its arguments have dtypes {first.dtype} and {other.dtype}; cast one")
    return first.dtype


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's own refuses shapes that are too large for it, in words about something else."""
    rank = max(map(len, shapes))
    sizes = [set(dims) - {1} for dims in zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True)]
    if any(len(each) > 1 for each in sizes):
        raise shape_error(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
    return tuple(max(each, default=1) for each in sizes)
