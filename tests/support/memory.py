"""Measures the memory that NumPy, Numba and Python allocate."""

import tracemalloc

from numba.core.compiler_lock import global_compiler_lock

# Python's own objects for one call, which no budget of arrays counts.
OBJECT_BYTES = 64 << 10


def peak_bytes(run):
    """The most that was allocated at once while the function ran, on any thread."""
    # A kernel that some back end was compiling in the background would count too.
    with global_compiler_lock:
        tracemalloc.start()
        try:
            run()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
