"""The stand-in for an array, and the table of the NumPy functions that it takes part in."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from gradwire._trace.places import untraceable
from gradwire._trace.trace import Trace, current_trace, escaped
from gradwire_graph.graph import Node, Op
from gradwire_graph.ops.elementwise import Cast
from gradwire_graph.ops.sources import Constant
from gradwire_proto.dtypes import ALL, COMPUTE, Array, DType

_Handler = TypeVar("_Handler", bound=Callable[..., Any])

# The handler of each supported function and ufunc.
SUPPORTED: dict[Any, Callable[..., Any]] = {}

_MODULES = ("np", np), ("np.linalg", np.linalg)
_ADVICE = {
    "copyto": "give like= to the function that makes the array",
    "expit": "write it as np.exp(-np.logaddexp(0, -x))",
    "einsum": "write it with @, * and np.sum",
    "tensordot": "write it with reshape and @",
    "fill_diagonal": "use gradwire.functions.fill_diagonal, which returns a new array",
    "lstsq": "use np.linalg.qr and gradwire.functions.solve_triangular",
    "pinv": "use np.linalg.qr and gradwire.functions.solve_triangular",
    "matrix_power": "write it with @",
}
_ANY_FUNCTION = "write it with the functions in docs/losses.md, or compute that part before the call"
BUILD_ANEW = "build a new array, with x = x + y, np.where, np.concatenate or gradwire.functions.fill_diagonal"

# Where most functions give a scalar, these give an array of no dimensions, which += would change in place.
_GIVE_ARRAYS = {"array", "asarray", "broadcast_to", "copy", "reshape", "squeeze", "where", "zeros", "ones", "full"}
_GIVE_ARRAYS |= {"zeros_like", "ones_like", "full_like"}

_METHODS = {"clip", "conj", "conjugate", "copy", "diagonal", "dot", "ravel", "squeeze", "swapaxes", "trace"}
_METHODS |= {"max", "mean", "min", "prod", "std", "sum", "var"}
# Python's integers up to this size are written into the graph, where the compiler can simplify with them.
_LARGEST_LITERAL = 2
_COMPUTE = frozenset(COMPUTE)


def supports(*names: str) -> Callable[[_Handler], _Handler]:
    """Makes a function the handler of those with these names in NumPy. An older NumPy may lack some."""

    def register(handler: _Handler) -> _Handler:
        for name in names:
            if function := getattr(np.linalg if "." in name else np, name.removeprefix("linalg."), None):
                SUPPORTED[function] = handler
        return handler

    return register


def dispatch(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if (handler := SUPPORTED.get(function)) is None:
        raise untraceable(f"{_full_name(function)} is not supported", _ADVICE.get(function.__name__, _ANY_FUNCTION))
    if kwargs:
        kwargs = {key: value for key, value in kwargs.items() if key not in ("out", "device") or value is not None}
        if "out" in kwargs:
            raise untraceable("an array cannot be changed in place, as += and out= do", BUILD_ANEW)
    if mismatch := _mismatch(handler, len(args), *kwargs):
        raise untraceable(
            f"{_full_name(function)} is not supported with these arguments ({mismatch})", "see docs/losses.md"
        )
    result = handler(*args, **kwargs)
    if type(result) is Tracer and not result._node.shape and function.__name__ in _GIVE_ARRAYS:
        return Tracer(result._node, array=True)
    return result


@functools.lru_cache(maxsize=1024)
def _mismatch(handler: Callable[..., Any], positional: int, *keywords: str) -> str | None:
    """Why the handler cannot take such arguments, if it cannot."""
    try:
        inspect.signature(handler).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


def _full_name(function: Any) -> str:
    name: str = function.__name__
    return next((f"{prefix}.{name}" for prefix, module in _MODULES if getattr(module, name, None) is function), name)


class Tracer:
    """An array that has a shape and a dtype, but no values yet."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, node: Node, weak: bool = False, array: bool = False) -> None:
        self._node = node
        self._array = array or node.shape != ()  # or else it stands for a scalar
        self._weak = weak  # it stands for a Python number, which leaves the dtype to the other operand

    shape: Any = property(operator.attrgetter("_node.shape"))
    dtype: Any = property(operator.attrgetter("_node.dtype"))
    size = property(operator.attrgetter("_node.spec.size"))
    nbytes = property(operator.attrgetter("_node.spec.nbytes"))
    itemsize = property(operator.attrgetter("_node.dtype.itemsize"))
    ndim = property(lambda self: len(self._node.shape))
    T = property(np.transpose)
    mT = property(lambda self: np.swapaxes(self, -1, -2))
    real = property(np.real)
    imag = property(np.imag)

    def astype(self, dtype: Any, order: str = "K", *, copy: bool = True) -> "Tracer":
        return lift(self, np.dtype(dtype))

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(getattr(np, name), self)
        if name in ("item", "tolist"):
            return self.__float__
        if not name.startswith("_") and callable(getattr(np.ndarray, name, None)):
            raise untraceable(f"the method {name} is not supported", _ANY_FUNCTION)
        raise AttributeError(f"a traced array has no attribute {name!r}")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch(function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "outer" and not kwargs:
            a, b = map(lift, args)
            return ufunc(a.reshape(a.shape + (1,) * b.ndim), b)
        if method != "__call__":
            raise untraceable(f"np.{ufunc.__name__}.{method} is not supported", _ANY_FUNCTION)
        return dispatch(ufunc, args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        return SUPPORTED[np.ndarray.__getitem__](self, index)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __copy__(self, *_: Any) -> "Tracer":
        return self

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"

    def __format__(self, _: str) -> str:
        return repr(self)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise untraceable("an array cannot be changed in place", BUILD_ANEW)

    def __bool__(self) -> NoReturn:
        raise untraceable(
            "a branch cannot depend on a traced value",
            "use np.where, np.maximum or np.minimum, and & or | for conditions",
        )

    def __float__(self, *_: Any) -> NoReturn:
        raise untraceable(
            "a traced value cannot become a Python number, or be stored in a plain array",
            "keep it an array: use np.exp for math.exp and the like, and np.stack to join scalars",
        )

    __int__ = __index__ = __complex__ = __round__ = __float__

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise untraceable(
            "a traced value cannot become a plain array",
            "use np.stack for np.array([...]), like=x for np.asarray and np.full, a @ b for a.dot(b), "
            "y[:, None] == np.arange(k) for np.eye(k)[y], and gradwire.functions for SciPy's",
        )


def lift(operand: Any, dtype: DType | None = None) -> Tracer:
    """Anything that NumPy takes as an array, as a tracer of the current trace."""
    if (trace := current_trace()) is None:
        raise escaped()
    if type(operand) is Tracer:
        # A tracer that stands for a Python number, or for an array of no dimensions, loses that here.
        node = trace.visible(operand._node)
        x = operand if node.shape and node is operand._node else Tracer(node)
    elif is_number(operand):
        trace.locate()
        # It is converted here, which saves a step.
        return Tracer(number(trace, operand, _as_numbers(operand).dtype if dtype is None else dtype))
    else:
        x = Tracer(_node_of(trace, operand))
    if dtype is None or dtype == x._node.dtype:
        return x
    return lift(np.not_equal(x, 0)) if dtype.kind == "b" else step(Cast(dtype.newbyteorder("=")), x)


def number(trace: Trace, value: Any, dtype: DType) -> Node:
    """A float is never a literal, or a learning rate that passed through 1.0 would compile a new program."""
    if type(value) in (int, bool) and abs(value) <= _LARGEST_LITERAL and dtype in ALL:
        return trace.record(_constant(value, dtype), ())[0]
    return trace.number(value, dtype)


def literal(value: float, dtype: DType) -> Tracer:
    """A number that is part of the graph."""
    return step(Constant(dtype, np.asarray(value, dtype).tobytes()))


@functools.cache
def _constant(value: int, dtype: DType) -> Constant:
    return Constant(dtype, np.asarray(value, dtype).tobytes())


def _node_of(trace: Trace, operand: Any) -> Node:
    if hasattr(operand, "_traced_in"):  # a held array
        return operand._traced_in(trace)  # type: ignore[no-any-return]
    if isinstance(operand, list | tuple) and has_tracer(operand):
        return SUPPORTED[np.stack](operand)._node  # type: ignore[no-any-return]
    if isinstance(operand, np.ma.MaskedArray | np.matrix):
        raise untraceable(f"a {type(operand).__name__} has rules of its own", "use a plain array")
    if _needs_its_own_gradient(operand):
        raise untraceable("a framework's tensor would get no gradient from here", "pass it as an argument of its own")
    if (array := _as_numbers(operand)).shape:
        return trace.array(array)
    trace.locate()
    return trace.number(array, array.dtype)


def _as_numbers(operand: Any) -> Array:
    if (array := np.asarray(operand)).dtype.kind in "OSU":
        raise untraceable(
            f"a value of type {type(operand).__name__} is not an array of numbers", "use a dense NumPy array"
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _needs_its_own_gradient(operand: Any) -> bool:
    """In PyTorch, Paddle or JAX."""
    by_flag = getattr(operand, "requires_grad", False) or not getattr(operand, "stop_gradient", True)
    return by_flag or type(operand).__name__.endswith("Tracer")


def is_number(operand: Any) -> bool:
    return type(operand) in (bool, int, float, complex)


def is_ordinary(operand: Any) -> bool:
    """Whether it is a Python number that leaves a floating dtype as it is, in every release of NumPy."""
    return type(operand) in (float, int) and -1e18 < operand < 1e18


def located_trace() -> Trace:
    """The current trace, ready for nodes from the user's current line."""
    if (trace := current_trace()) is None:
        raise escaped()
    trace.locate(skip=2)
    return trace


def step(op: Op, *arguments: Tracer) -> Tracer:
    """Records an op."""
    trace = located_trace()
    return Tracer(trace.record(op, tuple([trace.visible(each._node) for each in arguments]))[0])


def steps(op: Op, *arguments: Tracer) -> list[Tracer]:
    """As `step`, for an op with several results."""
    trace = located_trace()
    return [Tracer(node) for node in trace.record(op, tuple([trace.visible(each._node) for each in arguments]))]


def sample(operand: Any) -> Any:
    """Something small that NumPy promotes as it would the operand."""
    if is_number(operand):
        return operand
    if isinstance(operand, Tracer) and operand._weak:
        return operand.dtype.type(1).item()
    return np.ones(1, operand.dtype if isinstance(operand, np.ndarray | np.generic) else lift(operand).dtype)


def common_dtype(*operands: Any) -> DType:
    dtype = shared_dtype(operands)
    return np.result_type(*map(sample, operands)) if dtype is None else dtype


def shared_dtype(operands: Sequence[Any]) -> DType | None:
    """The floating or complex dtype of tracers that need no promotion, with each other or with Python's numbers."""
    dtype = None
    for operand in operands:
        if type(operand) is Tracer and not operand._weak and (dtype is None or dtype == operand._node.dtype):
            dtype = operand._node.dtype
        elif not is_ordinary(operand):
            return None
    return dtype if dtype is not None and dtype in _COMPUTE else None


def has_tracer(operand: Any) -> bool:
    if isinstance(operand, list | tuple):
        return any(map(has_tracer, operand))
    return isinstance(operand, Tracer) or hasattr(operand, "_traced_in")
