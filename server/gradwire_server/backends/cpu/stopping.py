"""Stops a long kernel midway, once its call is no longer wanted."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator

_SECONDS_BETWEEN_LOOKS = 0.02


@contextlib.contextmanager
def stop_flag(check: Callable[[], None]) -> Iterator[int]:
    """The address of a byte that is set as soon as `check` raises. The block then ends with that error.

    The caller is in native code meanwhile, so another thread does the looking.
    """
    flag, ended = ctypes.c_bool(), threading.Event()
    errors: list[Exception] = []

    def watch() -> None:
        try:
            while not ended.wait(_SECONDS_BETWEEN_LOOKS):
                check()
        except Exception as error:
            errors.append(error)
            flag.value = True

    threading.Thread(target=watch, name="stop-flag", daemon=True).start()
    try:
        yield ctypes.addressof(flag)
    finally:
        ended.set()
    if flag.value:
        raise errors.pop()
