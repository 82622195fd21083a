"""Measures the memory that NumPy and Python allocate."""

import tracemalloc

# Python's own objects for one call, which no budget of arrays counts.
OBJECT_BYTES = 64 << 10


def peak_bytes(run):
    """The most that was allocated at once while the function ran, on any thread."""
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
