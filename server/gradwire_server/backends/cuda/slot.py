"""A stream with fixed pinned buffers, which carries one run at a time to the GPU and back."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gradwire_proto.dtypes import Array, Contents
from gradwire_server.backends.cuda.device import Device
from gradwire_server.backends.cuda.pointer import Pointer, aligned


class Packing:
    """Host buffers laid end to end, so that one copy moves them all. Each group starts on an aligned offset."""

    def __init__(self, groups: Sequence[Sequence[Contents]]) -> None:
        self.nbytes = 0
        self._groups: list[slice] = []
        self._pieces: list[tuple[int, Array]] = []
        for group in groups:
            start = self.nbytes = aligned(self.nbytes)
            for contents in group:
                self._pieces.append((self.nbytes, piece := np.frombuffer(contents, np.uint8)))
                self.nbytes += len(piece)
            self._groups.append(slice(start, self.nbytes))

    def views(self, memory: Pointer) -> list[Pointer]:
        """Each group's share of the device's copy."""
        return [memory.part(group.start, group.stop - group.start) for group in self._groups]

    def overlaps(self, start: int, window: Array) -> Iterator[tuple[Array, Array]]:
        """Matching views of the host arrays and of `window`, which holds the bytes from `start` on."""
        for offset, piece in self._pieces:
            low, high = max(offset, start), min(offset + len(piece), start + len(window))
            if low < high:
                yield piece[low - offset : high - offset], window[low - start : high - start]


class Slot:
    """A run takes one upload and one download. Anything larger than a buffer goes in windows, through
    both buffers by turns, so that the host fills one while the GPU reads the other."""

    def __init__(self, device: Device, capacity: int, *, urgent: bool) -> None:
        self.current = device.new_stream(urgent=urgent)
        self._device = device
        self._capacity = capacity
        self._buffers = [device.pinned(capacity), device.pinned(capacity)]

    def upload(self, packing: Packing, memory: Pointer) -> None:
        """The buffers are in use until the stream has passed this point."""
        copied: list[Callable[[], None]] = []
        for turn, (start, window) in enumerate(self._windows(packing)):
            if turn >= 2:
                copied[turn - 2]()
            for piece, staged in packing.overlaps(start, window):
                np.copyto(staged, piece)
            self._device.upload(memory.part(start, len(window)), window)
            if start + 2 * self._capacity < packing.nbytes:
                copied.append(self._device.event())

    def download(self, packing: Packing, memory: Pointer) -> Callable[[], None]:
        """Queue the copy, and return a function that waits for it and fills the host arrays."""
        windows = self._windows(packing)
        arrived: list[Callable[[], None]] = []

        def request(turn: int) -> None:
            if turn < len(windows):
                start, window = windows[turn]
                self._device.download(window, memory.part(start, len(window)))
                arrived.append(self._device.event())

        def receive() -> None:
            if not windows:
                self._device.event()()
            for turn, (start, window) in enumerate(windows):
                request(turn + 1)
                arrived[turn]()
                for piece, staged in packing.overlaps(start, window):
                    np.copyto(piece, staged)

        request(0)
        return receive

    def _windows(self, packing: Packing) -> list[tuple[int, Array]]:
        starts = range(0, packing.nbytes, self._capacity)
        return [(start, self._buffers[turn % 2][: packing.nbytes - start]) for turn, start in enumerate(starts)]
