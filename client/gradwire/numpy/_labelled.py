"""NumPy's functions on traced values together with the arrays of pandas or xarray, whose rules are not NumPy's."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradwire._trace.arrays.labels import USE_TO_NUMPY, library_of
from gradwire._trace.arrays.tracer import Tracer, lift
from gradwire._trace.dispatch.table import dispatch, full_name
from gradwire._trace.trees import map_leaves
from gradwire._trace.user_code.places import untraceable
from gradwire.numpy import _pandas
from gradwire.numpy._pandas import TracedTable

# NumPy leaves these to a method or an operator of their first argument, if it has one.
_BY_METHOD = (
    "all amax amin any argmax argmin argsort around clip cumprod cumsum max mean min prod repeat round squeeze std sum "
    "take transpose var real imag"
)
# These would hand the labels on in some other way.
_SPLITS = "flip split array_split hsplit vsplit rollaxis"
_REFUSED = {
    "pandas": f"{_SPLITS} ptp cumsum cumprod argmax argmin argsort repeat",
    "xarray": f"{_SPLITS} reshape swapaxes moveaxis delete insert argpartition compress",
}
# These give their results the labels of one argument, if that is xarray's.
_WRAPPING = dict.fromkeys(["cholesky", "eig", "eigh", "inv", "pinv", "qr", "svd"], 0) | {"solve": 1, "lstsq": 1}


def with_labels(original: Any, x: Tracer) -> Any:
    """A traced argument, as the kind of array that the caller passed."""
    if not (library := library_of(original)):
        return x
    return TracedTable(x, original.axes) if library == "pandas" else _traced_data_array(original.copy(data=x))


def call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """As `dispatch`, for arguments that may have labels."""
    for each in args:
        if type(each) is not Tracer and (library := library_of(each)):
            if isinstance(function := np.trunc if function is np.fix else function, np.ufunc):
                return _ufunc(function, args, kwargs, library)
            return _function(function, args, kwargs)
    return dispatch(function, args, kwargs)


def _ufunc(ufunc: np.ufunc, args: Sequence[Any], kwargs: Mapping[str, Any], library: str) -> Any:
    if ufunc.signature and ufunc is not np.matmul:
        raise untraceable(f"{full_name(ufunc)} is not supported for an array of {library}", USE_TO_NUMPY)
    if "out" in kwargs or (ufunc is np.matmul and library == "xarray"):
        return dispatch(ufunc, [*map(_unlabelled, args)], kwargs)
    if {*map(library_of, args)} >= {"pandas", "xarray"}:
        raise untraceable("pandas and xarray would each apply their own rules", USE_TO_NUMPY)
    if library == "xarray":
        results = sys.modules["xarray"].apply_ufunc(
            ufunc, *args, kwargs=kwargs, output_core_dims=[()] * ufunc.nout, join="inner"
        )
        return _traced_data_array(results) if ufunc.nout == 1 else tuple(map(_traced_data_array, results))
    return (
        _pandas.product(*args) if ufunc is np.matmul else _pandas.elementwise(functools.partial(ufunc, **kwargs), *args)
    )


def _function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    first, name = args[0], function.__name__
    if (library := library_of(first)) and name in _REFUSED[library].split():
        raise untraceable(f"{full_name(function)} is not supported for an array of {library}", USE_TO_NUMPY)
    if library and name in _BY_METHOD.split() and (library == "xarray" or name not in ("real", "imag")):
        return function.__wrapped__(with_labels(first, _unlabelled(first)), *args[1:], **kwargs)
    results = dispatch(function, args if name == "clip" else [*map(_unlabelled, args)], kwargs)
    if name not in _WRAPPING or library_of(model := args[_WRAPPING[name]]) != "xarray":
        return results
    return map_leaves(lambda x: with_labels(model, x) if np.shape(x) == model.shape else x, results)


def _unlabelled(operand: Any) -> Any:
    return lift(operand) if library_of(operand) == "xarray" else _pandas.unlabelled(operand)


def _array_function(self: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    return call(function, args, kwargs)


def _array_ufunc(self: Any, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if method != "__call__":
        raise untraceable(f"{full_name(ufunc)}.{method} is not supported for an array with labels", USE_TO_NUMPY)
    return call(ufunc, args, kwargs)


_PROTOCOLS = {"__array_function__": _array_function, "__array_ufunc__": _array_ufunc}
for _name, _protocol in _PROTOCOLS.items():
    setattr(TracedTable, _name, _protocol)


def _traced_data_array(array: Any) -> Any:
    """xarray can hold a tracer, and so applies its own rules. It only lacks a way to hand NumPy's functions to it."""
    return _data_array_class()(array)


@functools.cache
def _data_array_class() -> type:
    return type("DataArray", (sys.modules["xarray"].DataArray,), {"__slots__": (), **_PROTOCOLS})
