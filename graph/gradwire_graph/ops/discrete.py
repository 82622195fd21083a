"""Rounding, remainders, and work on bits. All but a few have a derivative of zero."""

from typing import Any, ClassVar

import numpy as np

from gradwire_graph.checks import check_dtype
from gradwire_graph.graph import Gradients, Node, apply, where
from gradwire_graph.ops.elementwise import Elementwise
from gradwire_proto.dtypes import BOOL, EXACT, FLOAT32, FLOAT64, REAL, Array, DType
from gradwire_proto.spec import Spec

_INTEGERS = EXACT[1:]


class _Stepwise(Elementwise):
    takes: ClassVar[tuple[DType, ...]] = REAL
    stops_derivatives = True

    def vjp(self, g: Node, out: Node, *inputs: Node) -> Gradients:
        return [None] * len(inputs)


class Rint(_Stepwise):
    name = "rint"

    def body(self, x: Node) -> Node:
        """The least float whose last place is worth 1 does the rounding, when it is added."""
        whole = 2.0 ** np.finfo(x.dtype).nmant
        return where(abs(x) < whole, CopySign()(abs(x) + whole - whole, x), x)


class Floor(_Stepwise):
    name = "floor"

    def body(self, x: Node) -> Node:
        return where(Rint()(x) > x, Rint()(x) - 1, Rint()(x))


class Bitcast(Elementwise):
    """The same bits, as another dtype of the same size. One of the two is an integer, so it has no derivative."""

    name, takes = "bitcast", REAL + _INTEGERS
    dtype: DType

    def infer(self, x: Spec) -> Spec:
        check_dtype("x", x, self.takes)
        choices = _INTEGERS if x.dtype in REAL else self.takes
        result = Spec(x.shape, self.dtype)
        check_dtype("the result", result, tuple([each for each in choices if each.itemsize == x.dtype.itemsize]))
        return result

    def evaluate(self, x: Array) -> Any:
        return x.view(self.dtype)


class Signbit(_Stepwise):
    name = "signbit"

    @staticmethod
    def gives(dtype: DType) -> DType:
        return BOOL

    def body(self, x: Node) -> Node:
        return _bits(x) < 0


class CopySign(Elementwise):
    name, arity, takes = "copysign", 2, REAL

    def body(self, x: Node, y: Node) -> Node:
        return where(Signbit()(y), -abs(x), abs(x))

    def vjp(self, g: Node, out: Node, x: Node, y: Node) -> Gradients:
        return where(Signbit()(y), -g, g) * apply("phase", x), None


class NextAfter(Elementwise):
    name, arity, takes = "nextafter", 2, (FLOAT32, FLOAT64)

    def body(self, x: Node, y: Node) -> Node:
        outwards = (y > x).equals(x > 0)
        neighbour = Bitcast(x.dtype)(where(outwards, _bits(x) + 1, _bits(x) - 1))
        from_zero = apply("copysign", float(np.finfo(x.dtype).smallest_subnormal), y)
        return where((x < y) | (x > y), where(x.equals(0), from_zero, neighbour), where(x.equals(y), y, x + y))

    def vjp(self, g: Node, out: Node, x: Node, y: Node) -> Gradients:
        return g, None


class Quotient(Elementwise):
    """Of integers, rounded towards zero. The divisor must not be 0 or −1, on which a processor may trap."""

    name, arity, public, takes = "quotient", 2, False, _INTEGERS

    def evaluate(self, a: Array, b: Array) -> Any:
        return (a - np.fmod(a, b)) // b


class Fmod(Elementwise):
    """The remainder with the dividend's sign."""

    name, arity, takes = "fmod", 2, REAL + _INTEGERS

    def vjp(self, g: Node, out: Node, a: Node, b: Node) -> Gradients:
        return g, -g * Rint()((a - out) / b)


class Remainder(Fmod):
    """The remainder with the divisor's sign."""

    name = "remainder"

    def body(self, a: Node, b: Node) -> Node:
        rest = Fmod()(a, b)
        moved = where(_has_wrong_sign(rest, b), rest + b, rest)
        return CopySign()(moved, b) if a.dtype in REAL else moved


class FloorDivide(_Stepwise):
    name, arity, takes = "floor_divide", 2, REAL + _INTEGERS

    def body(self, a: Node, b: Node) -> Node:
        rest = Fmod()(a, b)
        below = _has_wrong_sign(rest, b).astype(a.dtype)
        if a.dtype in REAL:
            return where(b.equals(0), a / b, CopySign()(Rint()((a - rest) / b) - below, a / b))
        return where(b.equals(0), 0, where(_is_trap(b), -a, _quotient(a, b)) - below)


def integer_fmod(op: Fmod, a: Node, b: Node) -> Node | None:
    """The rewrite that leaves kernels only the remainders of floats."""
    return None if a.dtype in REAL else where(_is_trap(b), 0, a - _quotient(a, b) * b)


class BitwiseAnd(Elementwise):
    name, arity, takes = "bitwise_and", 2, _INTEGERS


class BitwiseOr(BitwiseAnd):
    name = "bitwise_or"


class BitwiseXor(BitwiseAnd):
    name = "bitwise_xor"


class LeftShift(BitwiseAnd):
    name = "left_shift"


class RightShift(BitwiseAnd):
    name = "right_shift"


def _bits(x: Node) -> Node:
    check_dtype("an argument", x.spec, (FLOAT32, FLOAT64))
    return Bitcast(np.dtype(f"i{x.dtype.itemsize}"))(x)


def _has_wrong_sign(rest: Node, divisor: Node) -> Node:
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


def _is_trap(divisor: Node) -> Node:
    return divisor.equals(0) | divisor.equals(-1) if divisor.dtype.kind == "i" else divisor.equals(0)


def _quotient(a: Node, b: Node) -> Node:
    return Quotient()(a, where(_is_trap(b), 1, b))
