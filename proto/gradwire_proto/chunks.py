"""Large tensors as a stream of chunks, each framed by hand: one copy in place of protobuf's three."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from gradwire_proto import framing
from gradwire_proto.dtypes import Contents

# The metadata by which a client asks for Progress messages.
PROGRESS_KEY = "gradwire-progress"
CHUNK_BYTES = 1 << 20

_FIELD = 1  # of both ComputeLarge messages


def split(tensors: Iterable[Contents]) -> Iterator[bytes]:
    """The serialised messages that carry the contents of `tensors`."""
    for contents in tensors:
        for start in range(0, len(contents), CHUNK_BYTES):
            chunk = contents[start : start + CHUNK_BYTES]
            yield b"".join((framing.header(_FIELD, len(chunk)), chunk))


def payload(message: bytes) -> memoryview | None:
    """The contents of a serialised message that holds just one chunk. Any other needs a full parse."""
    for skip in range(2, min(len(message), 6) + 1):
        if message[:skip] == framing.header(_FIELD, len(message) - skip):
            return memoryview(message)[skip:]
    return None


class Assembler:
    """Fills the contents of tensors, in order, from chunks of any size."""

    def __init__(self, tensors: Iterable[Contents]) -> None:
        self._gaps = deque(memoryview(contents) for contents in tensors if contents)
        self.missing = sum(map(len, self._gaps))  # negative once too much has come

    def add(self, chunk: Contents) -> None:
        rest = memoryview(chunk)
        self.missing -= len(rest)
        while rest and self._gaps:
            gap = self._gaps.popleft()
            count = min(len(gap), len(rest))
            # NumPy releases the GIL while it copies, and a memoryview does not.
            np.copyto(np.asarray(gap[:count]), np.asarray(rest[:count]))
            rest = rest[count:]
            if count < len(gap):
                self._gaps.appendleft(gap[count:])
