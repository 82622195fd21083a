"""The gradients of elementwise functions, as PyTorch has them."""

from collections.abc import Callable, Sequence

from gradwire_proto import dtypes
from gradwire_server.programs.graph import Graph, Lowered, Node, apply, where


def lower(graph: Graph, *arguments: Node, function: str) -> Lowered:
    out = apply(function, *arguments)
    return [out], lambda g: _GRADIENTS[function](g, out, *arguments)


def _power(g: Node, out: Node, x: Node, y: Node) -> Sequence[Node]:
    """x⁰ is constant in x, and 0ʸ in y, where the formulas would give 0·inf."""
    flat_in_y = apply("logical_and", apply("equal", x, 0), apply("greater_equal", _real(y), 0))
    return (
        where(apply("equal", y, 0), 0, g * (y * apply("power", x, y - 1)).conj()),
        g * where(flat_in_y, 0, out * apply("log", x)).conj(),
    )


def _absolute(g: Node, out: Node, x: Node) -> Sequence[Node]:
    return [g * (where(apply("equal", out, 0), 0, x / out) if x.dtype in dtypes.COMPLEX else apply("sign", x))]


def _larger(g: Node, a: Node, b: Node) -> tuple[Node, Node]:
    shared = where(apply("equal", a, b), g * 0.5, g)
    return where(apply("less", a, b), 0, shared), where(apply("less", b, a), 0, shared)


def _real(x: Node) -> Node:
    return x.cast(dtypes.real_dtype(x.dtype))


# Each takes the cotangent, the result and the arguments. A function that gives bool is never asked.
_GRADIENTS: dict[str, Callable[..., Sequence[Node | None]]] = {
    "add": lambda g, out, a, b: [g, g],
    "subtract": lambda g, out, a, b: [g, -g],
    "multiply": lambda g, out, a, b: [g * b.conj(), g * a.conj()],
    "divide": lambda g, out, a, b: [g / b.conj(), -(g * (out / b).conj())],
    "power": _power,
    "negative": lambda g, out, x: [-g],
    "exp": lambda g, out, x: [g * out.conj()],
    "expm1": lambda g, out, x: [g * apply("exp", x).conj()],
    "log": lambda g, out, x: [g / x.conj()],
    "log1p": lambda g, out, x: [g / (x + 1).conj()],
    "sqrt": lambda g, out, x: [g / (out * 2).conj()],
    "square": lambda g, out, x: [g * (x * 2).conj()],
    "absolute": _absolute,
    "sign": lambda g, out, x: [None],
    "tanh": lambda g, out, x: [g * apply("subtract", 1, out * out).conj()],
    "sin": lambda g, out, x: [g * apply("cos", x).conj()],
    "cos": lambda g, out, x: [-(g * apply("sin", x).conj())],
    "maximum": lambda g, out, a, b: _larger(g, a, b),
    "minimum": lambda g, out, a, b: _larger(g, b, a),
    "where": lambda g, out, condition, a, b: [None, where(condition, g, 0), where(condition, 0, g)],
    "conjugate": lambda g, out, z: [g.conj()],
    "real": lambda g, out, z: [g],
    "imag": lambda g, out, z: [g.cast(z.dtype) * 1j],
}
