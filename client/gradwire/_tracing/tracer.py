"""The stand-in for an array, and the table of the NumPy functions that it takes part in."""

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from gradwire._tracing.trace import Trace, Value, untraceable
from gradwire_proto.dtypes import DType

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
_BUILD_ANEW = "build a new array, with x = x + y, np.where, np.concatenate or gradwire.functions.fill_diagonal"

# Where most functions give a scalar, these give an array of no dimensions, which += would change in place.
_GIVE_ARRAYS = {"array", "asarray", "broadcast_to", "copy", "reshape", "squeeze", "where", "zeros", "ones", "full"}
_GIVE_ARRAYS |= {"zeros_like", "ones_like", "full_like"}

_METHODS = {"clip", "conj", "conjugate", "copy", "diagonal", "dot", "ravel", "squeeze", "swapaxes", "trace"}
_METHODS |= {"max", "mean", "min", "prod", "std", "sum", "var"}
_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "pow": np.power,
    "matmul": np.matmul,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_OTHER_OPERATORS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}


def supports(*names: str) -> Callable[[_Handler], _Handler]:
    """Makes a function the handler of those with these names in NumPy. An older NumPy may lack some."""

    def register(handler: _Handler) -> _Handler:
        for name in names:
            if function := getattr(np.linalg if "." in name else np, name.removeprefix("linalg."), None):
                SUPPORTED[function] = handler
        return handler

    return register


def dispatch(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = function.__name__
    name = next((f"{prefix}.{name}" for prefix, module in _MODULES if getattr(module, name, None) is function), name)
    if function not in SUPPORTED:
        raise untraceable(f"{name} is not supported", _ADVICE.get(function.__name__, _ANY_FUNCTION))
    options = {key: value for key, value in kwargs.items() if key not in ("out", "device") or value is not None}
    if "out" in options:
        raise untraceable("an array cannot be changed in place, as += and out= do", _BUILD_ANEW)
    try:
        _signature(SUPPORTED[function]).bind(*args, **options)
    except TypeError as error:
        raise untraceable(f"{name} is not supported with these arguments ({error})", "see docs/losses.md") from None
    result = SUPPORTED[function](*args, **options)
    if isinstance(result, Tracer) and not result.shape and function.__name__ in _GIVE_ARRAYS:
        return Tracer(result._value, array=True)
    return result


_signature = functools.cache(inspect.signature)


class Tracer:
    """An array that has a shape and a dtype, but no values yet."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: Value, *, weak: bool = False, array: bool = False) -> None:
        self._value = value
        self._array = array or bool(value.spec.shape)  # or else it stands for a scalar
        self._weak = weak  # it stands for a Python number, which leaves the dtype to the other operand

    shape = property(lambda self: self._value.spec.shape)
    dtype = property(lambda self: self._value.spec.dtype)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self._value.spec.nbytes)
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
        raise untraceable("an array cannot be changed in place", _BUILD_ANEW)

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
    trace = Trace.current()
    if trace is None or (isinstance(operand, Tracer) and operand._value.trace is not trace):
        raise untraceable(
            "a traced value is used outside the call or thread that made it",
            "pass it as an argument; a gradient cannot be differentiated again",
        )
    if isinstance(operand, Tracer):
        value = operand._value
    elif hasattr(operand, "_traced_in"):  # a held array
        value = operand._traced_in(trace)
    elif isinstance(operand, list | tuple) and has_tracer(operand):
        value = SUPPORTED[np.stack](operand)._value
    elif isinstance(operand, np.ma.MaskedArray | np.matrix):
        raise untraceable(f"a {type(operand).__name__} has rules of its own", "use a plain array")
    elif _needs_its_own_gradient(operand):
        raise untraceable("a framework's tensor would get no gradient from here", "pass it as an argument of its own")
    else:
        if (array := np.asarray(operand)).dtype.kind in "OSU":
            raise untraceable(f"a {type(operand).__name__} is not an array of numbers", "use a dense NumPy array")
        # A scalar is converted here, which saves a step.
        dtype_sent = dtype if dtype is not None and is_number(operand) else array.dtype.newbyteorder("=")
        value = trace.constant(np.asarray(operand if is_number(operand) else array, dtype_sent))
    x = Tracer(value)
    if dtype is None or dtype == x.dtype:
        return x
    return lift(np.not_equal(x, 0)) if dtype.kind == "b" else step("cast", x, dtype=dtype.name)


def _needs_its_own_gradient(operand: Any) -> bool:
    """In PyTorch, Paddle or JAX."""
    by_flag = getattr(operand, "requires_grad", False) or not getattr(operand, "stop_gradient", True)
    return by_flag or type(operand).__name__.endswith("Tracer")


def is_number(operand: Any) -> bool:
    return type(operand) in (bool, int, float, complex)


def step(op: str, *arguments: Tracer, **options: Hashable) -> Tracer:
    return steps(op, *arguments, **options)[0]


def steps(op: str, *arguments: Tracer, **options: Hashable) -> list[Tracer]:
    """Records a step on values of the current trace, and gives its results."""
    trace = Trace.current()
    assert trace is not None
    return [Tracer(value) for value in trace.record(op, [each._value for each in arguments], **options)]


def sample(operand: Any) -> Any:
    """Something small that NumPy promotes as it would the operand."""
    if is_number(operand):
        return operand
    if isinstance(operand, Tracer) and operand._weak:
        return 1j if operand.dtype.kind == "c" else 1.0
    return np.ones(1, operand.dtype if isinstance(operand, np.ndarray | np.generic) else lift(operand).dtype)


def common_dtype(*operands: Any) -> DType:
    return np.result_type(*map(sample, operands))


def has_tracer(operand: Any) -> bool:
    if isinstance(operand, list | tuple):
        return any(map(has_tracer, operand))
    return isinstance(operand, Tracer) or hasattr(operand, "_traced_in")


def _operator(ufunc: np.ufunc, *, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        result = dispatch(ufunc, operands[::-1] if reflected else operands, {})
        weak = result.dtype.kind in "fc" and all(is_number(sample(operand)) for operand in operands)
        return Tracer(result._value, weak=weak)

    return method


def _in_place(self: Tracer, other: Any) -> Any:
    if self._array:
        raise untraceable("an array cannot be changed in place, as += does", _BUILD_ANEW)
    return NotImplemented  # a scalar is never changed: Python falls back on x = x + y


for _name, _ufunc in (_BINARY | _OTHER_OPERATORS).items():
    setattr(Tracer, f"__{_name}__", _operator(_ufunc))
    if _name in _BINARY:
        setattr(Tracer, f"__r{_name}__", _operator(_ufunc, reflected=True))
        setattr(Tracer, f"__i{_name}__", _in_place)
