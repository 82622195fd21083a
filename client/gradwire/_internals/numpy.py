"""Quick readings of NumPy's global state. Tracing takes them too often for the public ones."""

import ctypes
import sys
from collections.abc import Callable, Hashable

import numpy as np

_MT19937_BYTES = 4 * 625  # its 624 words, and its position among them


def _errstate_getter() -> Callable[[], Hashable]:
    if variable := getattr(sys.modules.get("numpy._core.umath"), "_extobj_contextvar", None):
        return variable.get  # type: ignore[no-any-return]
    if of_numpy_1 := getattr(np, "geterrobj", None):
        return lambda: of_numpy_1()[1]
    return lambda: tuple(np.geterr().values())


# Gives something that changes whenever `np.geterr()` does. That would add a quarter to the time of a traced step.
errstate_key = _errstate_getter()


def state_of(bits: np.random.MT19937) -> bytes:
    return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
