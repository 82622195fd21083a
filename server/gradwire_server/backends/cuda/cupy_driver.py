"""Finds the C functions behind CuPy's bindings, for the walker to call."""

import ctypes
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from cupy.cuda import cublas, cusolver, driver

from gradwire_server.backends.cuda.device import Argument, CFunction, Function
from gradwire_server.backends.cuda.launching.recording import RoutineCall, split

_PREFIXES = {cublas: "cublas", cusolver: "cusolverDn"}
# The bytes of each type in CuPy's signatures. The walker cannot pass any other, such as a double.
_WIDTHS = {"char": 1, "int": 4, "intptr_t": 8, "size_t": 8, "int64_t": 8, "long long": 8}


class CupyDriver:
    def __init__(self, stream: Callable[[], int], event: Callable[[], int]) -> None:
        self.stream, self.event = stream, event

    def function(self, name: str) -> CFunction:
        return _driver_function(name)

    def kernel(self, function: Function, arguments: Sequence[Argument]) -> tuple[int, Sequence[Argument]]:
        return function.handle.handles[function.name].ptr, arguments

    def routine(self, call: RoutineCall) -> CFunction:
        """It checks the arguments as the binding would, since C would cut a number short without a word."""
        function, widths = prototype(call.binding, call.name)
        if len(call.arguments) != len(widths):
            raise TypeError(f"{call.name} takes {len(widths)} arguments, not {len(call.arguments)}")
        for argument, width in zip(call.arguments, widths, strict=True):
            register, number = split(argument)
            if not register and not -(limit := 1 << 8 * width - 1) <= number < limit:
                raise OverflowError(f"{number:,} is too large for an argument of {call.name}")
        return CFunction(_address(function), call.binding.check_status)


@functools.cache
def prototype(binding: Any, name: str) -> tuple[Any, list[int]]:
    """A routine's C function, and the bytes of each of its arguments. A binding is CuPy's, or has ctypes' functions."""
    routine = getattr(binding, name)
    if binding not in _PREFIXES:
        return routine, list(map(ctypes.sizeof, routine.argtypes))
    # A search from CuPy's own module finds the very library that it is linked to.
    library, symbol = ctypes.CDLL(binding.__file__), _PREFIXES[binding] + name[0].upper() + name[1:]
    # Where cuBLAS has both, the plain name belongs to its old interface, which takes no handle.
    function = getattr(library, f"{symbol}_v2", None) or getattr(library, symbol)
    # Cython starts each docstring with the signature.
    return function, [_WIDTHS[each] for each in re.findall(r"(?:\(|, )([\w ]+) \w+", routine.__doc__.splitlines()[0])]


@functools.cache
def _driver_function(name: str) -> CFunction:
    return CFunction(_address(getattr(ctypes.CDLL("libcuda.so.1"), name)), driver.check_status)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
