"""Device arrays and their namespace: NumPy underneath, with only what is safe to ask of CuPy."""

import contextvars
import operator
import types

import numpy as np

from gradwire_graph.rules.steps import FUNCTIONS

current_stream = contextvars.ContextVar("current_stream", default=None)

MOVES = [
    "arange",
    "ascontiguousarray",
    "broadcast_to",
    "concatenate",
    "eye",
    "full",
    "imag",
    "real",
    "ones",
    "take_along_axis",
    "where",
    "zeros",
]
ARITHMETIC = [
    *("abs", "any", "argmax", "clip", "conj", "exp", "frexp", "isfinite", "isnan", "ldexp", "max", "maximum"),
    *("prod", "sign", "sqrt", "sum"),
    *("all", "argsort", "min", *sorted(set(FUNCTIONS) - {"where", "real", "imag"})),
]
METHODS = ["copy", "diagonal", "reshape", "swapaxes", "transpose", "view"]


class DeviceArray:
    __array_ufunc__ = None
    __hash__ = None
    shared = False

    def __init__(self, values):
        assert values.dtype.name not in ("float16", "bfloat16"), "16-bit floats are for our own kernels"
        self._values = values
        self._stream = current_stream.get()

    def use(self):
        assert current_stream.get() is not None, "no stream is current"
        assert self.shared or self._stream is current_stream.get(), "used outside the stream that allocated it"
        return self._values

    def __getattr__(self, name):
        if name in ("shape", "dtype", "size", "strides", "itemsize", "flags"):
            return getattr(self._values, name)
        if name in METHODS:
            return lambda *args: apply(getattr(np.ndarray, name), self, *args)
        if name in ("real", "imag"):
            return apply(getattr, self, name)
        raise AttributeError(name)

    def __setattr__(self, name, value):
        if name in ("real", "imag"):
            apply(setattr, self, name, value)
        else:
            super().__setattr__(name, value)

    def astype(self, dtype):
        return compute(np.ndarray.astype, self, dtype)

    def __getitem__(self, index):
        return apply(operator.getitem, self, _basic(index))

    def __setitem__(self, index, value):
        same = not isinstance(value, DeviceArray) or value.dtype == self.dtype
        (apply if same else compute)(operator.setitem, self, _basic(index), value)

    def _sync(self, *args, **kwargs):
        raise AssertionError("reading a value back would wait for the GPU")

    __array__ = __bool__ = __float__ = __int__ = __index__ = __iter__ = _sync


def apply(function, *args, **kwargs):
    assert current_stream.get() is not None, "no stream is current"
    with np.errstate(all="ignore"):
        return _wrap(function(*map(_unwrap, args), **kwargs))


def compute(function, *args, **kwargs):
    for argument in args:
        single = isinstance(argument, DeviceArray) and argument.dtype in (np.float32, np.complex64)
        assert not single, "CuPy's float32 arithmetic flushes subnormals"
    assert set(kwargs) <= {"axis", "keepdims"}
    return apply(function, *args, **kwargs)


def _basic(index):
    assert not any(isinstance(part, DeviceArray | list) for part in (index if type(index) is tuple else [index]))
    return index


def _unwrap(value):
    assert not isinstance(value, np.ndarray), "a host array among device arrays"
    if isinstance(value, list):
        return [_unwrap(each) for each in value]
    return value.use() if isinstance(value, DeviceArray) else value


def _wrap(value):
    if isinstance(value, tuple):
        return tuple(map(_wrap, value))
    return None if value is None else DeviceArray(np.asarray(value))


def _uninitialised(shape, dtype):
    values = np.empty(shape, dtype)
    values.reshape(-1).view(np.uint8)[:] = 0xFF
    return values


def _column_major_qr(a, mode):
    # CuPy's factors are transposed views.
    return tuple(np.ascontiguousarray(factor.swapaxes(1, 2)).swapaxes(1, 2) for factor in np.linalg.qr(a, mode))


def _bind(run, function):
    return lambda *args, **kwargs: run(function, *args, **kwargs)


def namespace():
    return types.SimpleNamespace(
        **{name: _bind(apply, getattr(np, name)) for name in MOVES},
        **{name: _bind(compute, getattr(np, name)) for name in set(ARITHMETIC) - set(MOVES)},
        empty=_bind(apply, _uninitialised),
        linalg=types.SimpleNamespace(qr=_bind(apply, _column_major_qr)),
    )


for _name in ("add", "sub", "mul", "truediv", "pow", "and", "or", "neg", "invert", "eq", "ne", "lt", "le", "gt"):
    _function = getattr(operator, f"__{_name}__")
    setattr(DeviceArray, f"__{_name}__", _bind(compute, _function))
DeviceArray.__rmul__ = DeviceArray.__mul__
DeviceArray.__rsub__ = lambda self, other: -self + other
