"""The limit on the arrays that tracing builds in the client, such as the indices for `np.repeat`.

The server budgets what a program computes, but it never hears of a loss whose tracing has run out of memory.
"""

import contextlib
import functools
import os
from pathlib import Path

from gradwire._trace.user_code.places import at_user_line
from gradwire_proto.errors import TooLargeError

# Building an array and sending it takes a few copies.
_COPIES = 4
_USUAL_MEMORY = 16 << 30  # where the system does not say
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def fits(count: float, itemsize: int = 8) -> bool:
    return count * itemsize <= _max_bytes()


def check_fits(what: str, count: float, itemsize: int = 8) -> None:
    if not fits(count, itemsize):
        raise at_user_line(
            TooLargeError,
            f"{what} would take {count * itemsize / 2**30:,.1f} GiB in the client, whose memory allows "
            f"{_max_bytes() / 2**30:,.1f} GiB; check the size, or work in pieces with gradwire.scan",
        )


@functools.cache
def _max_bytes() -> int:
    memory = _USUAL_MEMORY
    with contextlib.suppress(AttributeError, ValueError, OSError):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):  # with no limit, it may say "max"
            memory = min(memory, int(Path(path).read_text()))
    return memory // _COPIES
