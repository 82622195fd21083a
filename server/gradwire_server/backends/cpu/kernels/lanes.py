"""SIMD values for Numba: a cache line's worth of neighbouring elements, with their arithmetic.

Numba's own vectoriser keeps no running sums of vectors in registers, which every matrix product needs.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from gradwire_proto.dtypes import DType
from gradwire_server.backends.cpu.kernels.memory import pointer

# One AVX-512 register, or two or four narrower ones, whose chains of additions then run side by side.
_BYTES = 64
_CONTRACT = ("contract",)


def lane_count(dtype: DType) -> int:
    return _BYTES // dtype.itemsize


class _Lanes(types.Type):  # type: ignore[misc]
    """Complex lanes keep memory's order: real and imaginary parts alternate."""

    def __init__(self, scalar: Any) -> None:
        super().__init__(f"Lanes({scalar})")
        self.is_complex = isinstance(scalar, types.Complex)
        bits = scalar.bitwidth // (2 if self.is_complex else 1)
        self.vector = ir.VectorType(ir.FloatType() if bits == 32 else ir.DoubleType(), _BYTES * 8 // bits)


class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        super().__init__(manager, lanes, lanes.vector)


register_model(_Lanes)(_LanesModel)


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return pointer(context, builder, kind, array, index, _Lanes(kind.dtype).vector)


def _load(typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, array, *arguments), align=4)

    return _Lanes(array.dtype)(array, types.intp), generate


def _store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, array, *arguments[:2]), align=4)

    return types.void(array, types.intp, value), generate


def _splat(typing: Any, array: Any, index: Any) -> Any:
    """One element of an array, in every lane."""
    lanes = _Lanes(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element = ir.VectorType(lanes.vector.element, 2 if lanes.is_complex else 1)
        value = builder.load(pointer(context, builder, array, arguments[0], arguments[1], element), align=4)
        picks = [i % element.count for i in range(lanes.vector.count)]
        return builder.shuffle_vector(value, value, ir.VectorType(ir.IntType(32), len(picks))(picks))

    return lanes(array, types.intp), generate


def _zeros_like(typing: Any, array: Any) -> Any:
    lanes = _Lanes(array.dtype)
    return lanes(array), lambda *_: lanes.vector(None)


def _pick(builder: Any, a: Any, b: Any, index: Callable[[int], int]) -> Any:
    """The vector whose element i is element index(i) of a and b joined."""
    count = a.type.count
    return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), count)([index(i) for i in range(count)]))


def _mix(builder: Any, real: Any, imaginary: Any) -> Any:
    return _pick(builder, real, imaginary, lambda i: i + i % 2 * real.type.count)


def _swap_parts(builder: Any, a: Any) -> Any:
    return _pick(builder, a, a, lambda i: i ^ 1)


def _conj(builder: Any, is_complex: bool, a: Any) -> Any:
    return _mix(builder, a, builder.fneg(a)) if is_complex else a


def _without_real(builder: Any, is_complex: bool, a: Any) -> Any:
    return _mix(builder, a.type(None), a) if is_complex else a.type(None)


def _add(builder: Any, is_complex: bool, a: Any, b: Any) -> Any:
    return builder.fadd(a, b, flags=_CONTRACT)


def _subtract(builder: Any, is_complex: bool, a: Any, b: Any) -> Any:
    return builder.fsub(a, b, flags=_CONTRACT)


def _multiply(builder: Any, is_complex: bool, a: Any, b: Any) -> Any:
    if not is_complex:
        return builder.fmul(a, b, flags=_CONTRACT)
    straight = builder.fmul(_pick(builder, a, a, lambda i: i & ~1), b, flags=_CONTRACT)
    crossed = builder.fmul(_pick(builder, a, a, lambda i: i | 1), _swap_parts(builder, b), flags=_CONTRACT)
    return _mix(builder, _subtract(builder, True, straight, crossed), _add(builder, True, straight, crossed))


def _divide(builder: Any, is_complex: bool, a: Any, b: Any) -> Any:
    if not is_complex:
        return builder.fdiv(a, b)
    # Dividing b by its larger part first keeps |b|² in range.
    size = builder.select(builder.fcmp_ordered("<", b, b.type(None)), builder.fneg(b), b)
    other = _swap_parts(builder, size)
    size = builder.select(builder.fcmp_ordered("<", size, other), other, size)
    b = builder.fdiv(b, size)
    squares = builder.fmul(b, b)
    inverse = builder.fdiv(_conj(builder, True, b), builder.fadd(squares, _swap_parts(builder, squares)))
    return builder.fdiv(_multiply(builder, True, a, inverse), size)


def _generator(emit: Callable[..., Any], lanes: _Lanes) -> Callable[..., Any]:
    return lambda context, builder, signature, arguments: emit(builder, lanes.is_complex, *arguments)


def _unary(emit: Callable[..., Any]) -> Any:
    def typed(typing: Any, a: Any) -> Any:
        return a(a), _generator(emit, a)

    return intrinsic(typed)


def _overload_binary(operation: Callable[..., Any], emit: Callable[..., Any]) -> None:
    def typed(typing: Any, a: Any, b: Any) -> Any:
        return a(a, b), _generator(emit, a)

    apply = intrinsic(typed)
    overload(operation)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, _Lanes) and a == b else None)


load, store, splat, zeros_like = map(intrinsic, (_load, _store, _splat, _zeros_like))
conj, without_real = _unary(_conj), _unary(_without_real)

for _operation, _emit in (
    (operator.add, _add),
    (operator.iadd, _add),
    (operator.sub, _subtract),
    (operator.isub, _subtract),
    (operator.mul, _multiply),
    (operator.truediv, _divide),
):
    _overload_binary(_operation, _emit)
