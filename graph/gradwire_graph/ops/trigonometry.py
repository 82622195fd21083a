"""The tangent, the hyperbolic functions and the inverses, over the few functions that kernels have.

The complex inverses follow Kahan, "Branch cuts for complex elementary functions", so that the sign of a zero chooses
the side of a cut as it does in NumPy.
"""

import math
from collections.abc import Callable

from gradwire_graph.graph import Gradients, Node, apply, where
from gradwire_graph.ops.elementwise import Elementwise, SechSquared, largest_part, partwise
from gradwire_proto.dtypes import INEXACT, REAL

# Beyond this, 1 is lost beside x², and e⁻ˣ beside eˣ is lost long before.
_LARGE = 1e9


class Arctan2(Elementwise):
    name, arity, takes = "arctan2", 2, REAL

    def vjp(self, g: Node, out: Node, y: Node, x: Node) -> Gradients:
        radius = Hypot()(y, x)
        return g * (x / radius / radius), -g * (y / radius / radius)


class Hypot(Elementwise):
    name, arity, takes = "hypot", 2, REAL

    def vjp(self, g: Node, out: Node, a: Node, b: Node) -> Gradients:
        """As for the size of a complex number, which has a gradient of 0 at 0."""
        direction = apply("phase", apply("complex", a, b))
        return g * direction.real, g * direction.imag


class _Function(Elementwise):
    takes = INEXACT

    def body(self, x: Node) -> Node:
        return self.of_complex(x) if x.is_complex else self.of_real(x)

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [g * self.slope(out, x).conj()]

    def of_real(self, x: Node) -> Node:
        raise NotImplementedError

    def of_complex(self, z: Node) -> Node:
        raise NotImplementedError

    def slope(self, out: Node, x: Node) -> Node:
        raise NotImplementedError


class Tan(_Function):
    name = "tan"

    def of_real(self, x: Node) -> Node:
        return apply("sin", x) / apply("cos", x)

    def of_complex(self, z: Node) -> Node:
        return _swapped(apply("tanh", _swapped(z)))

    def slope(self, out: Node, x: Node) -> Node:
        return SechSquared()(_swapped(x)).conj() if x.is_complex else out * out + 1


class Sinh(_Function):
    name = "sinh"

    def of_real(self, x: Node) -> Node:
        growth = apply("expm1", abs(x))
        return apply("copysign", where(growth < _LARGE, (growth + growth / (growth + 1)) * 0.5, _half_exp(x)), x)

    def of_complex(self, z: Node) -> Node:
        return _swapped(apply("sin", _swapped(z)))

    def slope(self, out: Node, x: Node) -> Node:
        return Cosh()(x)


class Cosh(_Function):
    name = "cosh"

    def of_real(self, x: Node) -> Node:
        power = apply("exp", abs(x))
        return where(power < _LARGE, (power + 1 / power) * 0.5, _half_exp(x))

    def of_complex(self, z: Node) -> Node:
        return apply("cos", _swapped(z)).conj()

    def slope(self, out: Node, x: Node) -> Node:
        return Sinh()(x)


class Arcsin(_Function):
    name = "arcsin"

    def of_real(self, x: Node) -> Node:
        return Arctan2()(x, _root_of_sum(1, -x) * _root_of_sum(1, x))

    def of_complex(self, z: Node) -> Node:
        z, arcsinh = _shrunk(z)
        minus, plus = _root_of_sum(1, -z), _root_of_sum(1, z)
        return apply("complex", Arctan2()(z.real, (minus * plus).real), arcsinh((minus.conj() * plus).imag))

    def slope(self, out: Node, x: Node) -> Node:
        return 1 / (_root_of_sum(1, -x) * _root_of_sum(1, x))


class Arccos(_Function):
    name = "arccos"

    def of_real(self, x: Node) -> Node:
        return Arctan2()(_root_of_sum(1, -x), _root_of_sum(1, x)) * 2

    def of_complex(self, z: Node) -> Node:
        z, arcsinh = _shrunk(z)
        minus, plus = _root_of_sum(1, -z), _root_of_sum(1, z)
        return apply("complex", Arctan2()(minus.real, plus.real) * 2, arcsinh((plus.conj() * minus).imag))

    def slope(self, out: Node, x: Node) -> Node:
        return -Arcsin().slope(out, x)


class Arctan(_Function):
    name = "arctan"

    def of_real(self, x: Node) -> Node:
        return apply("arctan2", x, 1)

    def of_complex(self, z: Node) -> Node:
        return _swapped(Arctanh()(_swapped(z)))

    def slope(self, out: Node, x: Node) -> Node:
        return 1 / (x * x + 1)


class Arcsinh(_Function):
    name = "arcsinh"

    def of_real(self, x: Node) -> Node:
        size = abs(x)
        usual = apply("log1p", size + size * size / (apply("sqrt", size * size + 1) + 1))
        return apply("copysign", where(size < _LARGE, usual, apply("log", size) + math.log(2)), x)

    def of_complex(self, z: Node) -> Node:
        return _swapped(Arcsin()(_swapped(z)))

    def slope(self, out: Node, x: Node) -> Node:
        return Arcsin().slope(out, _swapped(x)).conj() if x.is_complex else 1 / apply("hypot", x, 1)


class Arccosh(_Function):
    name = "arccosh"

    def of_real(self, x: Node) -> Node:
        usual = apply("log1p", x - 1 + _root_of_sum(-1, x) * _root_of_sum(1, x))
        return where(x < _LARGE, usual, apply("log", x) + math.log(2))

    def of_complex(self, z: Node) -> Node:
        z, arcsinh = _shrunk(z)
        minus, plus = _root_of_sum(-1, z), _root_of_sum(1, z)
        return apply("complex", arcsinh((minus.conj() * plus).real), Arctan2()(minus.imag, plus.real) * 2)

    def slope(self, out: Node, x: Node) -> Node:
        return 1 / (_root_of_sum(-1, x) * _root_of_sum(1, x))


class Arctanh(_Function):
    name = "arctanh"

    def of_real(self, x: Node) -> Node:
        return apply("copysign", apply("log1p", abs(x) * 2 / (1 - abs(x))) * 0.5, x)

    def of_complex(self, z: Node) -> Node:
        """The real parts of the two logarithms cancel, except near ±1."""
        twice = apply("log1p", z) - apply("log1p", -z)
        distance = Hypot()(1 - abs(z.real), z.imag)
        far = apply("copysign", apply("log1p", abs(z.real) / distance * 4 / distance), z.real) * 0.25
        return apply("complex", where(distance < 0.5, twice.real * 0.5, far), twice.imag * 0.5)

    def slope(self, out: Node, x: Node) -> Node:
        return 1 / ((1 - x) * (x + 1))


def _swapped(z: Node) -> Node:
    """i·conj(z), which turns a function into its hyperbolic twin and back."""
    return apply("complex", z.imag, z.real)


def _root_of_sum(one: int, z: Node) -> Node:
    """√(z ± 1). Adding a complex 1 would lose the sign of an imaginary part that is zero."""
    return apply("sqrt", apply("complex", z.real + one, z.imag) if z.is_complex else z + one)


def _shrunk(z: Node) -> tuple[Node, Callable[[Node], Node]]:
    """Halves a z so large that |z| may overflow. With it comes an arcsinh that puts back the log 2 that is lost."""
    is_large = largest_part(z) > _LARGE

    def arcsinh(x: Node) -> Node:
        return apply("copysign", abs(Arcsinh()(x)) + is_large.astype(x.dtype) * math.log(2), x)

    return partwise(lambda part: where(is_large, part * 0.5, part), z), arcsinh


def _half_exp(x: Node) -> Node:
    """exp|x| / 2, which may be finite when exp|x| is not."""
    root = apply("exp", abs(x) * 0.5)
    return root * 0.5 * root
