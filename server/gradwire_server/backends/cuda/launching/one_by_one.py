"""Follows a script from Python, through the device's own methods and bindings.

This serves a run that is timed launch by launch, and a GPU on which the walker has failed its self-check.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, MutableSequence, Sequence

from gradwire_proto.dtypes import Array
from gradwire_server.backends.cuda.device import Argument, Device, Tensor
from gradwire_server.backends.cuda.launching import script
from gradwire_server.backends.cuda.launching.recording import RoutineCall, split
from gradwire_server.backends.cuda.launching.script import Calls, Choice, Fill, KernelStart, Loop, PythonCall, Step
from gradwire_server.backends.cuda.pointer import Pointer
from gradwire_server.backends.stopwatch import Stopwatch


class Flag(threading.local):
    """A pinned byte for each thread, to receive a branch's condition. It is kept, as freeing waits for the device."""

    def __init__(self, device: Device) -> None:
        self._device = device

    @functools.cached_property
    def byte(self) -> Array:
        return self._device.pinned(1)[:]

    def address(self) -> int:
        return int(self.byte.ctypes.data)


class Run:
    """One run of a script. `registers` has the value of each."""

    def __init__(
        self,
        device: Device,
        flag: Flag,
        registers: MutableSequence[int],
        check: Callable[[], None],
        stopwatch: Stopwatch | None,
    ) -> None:
        self._device, self._flag, self._registers = device, flag, registers
        self._check, self._stopwatch = check, stopwatch
        self._seconds_queued = 0.0  # since the last mark
        self._wait_for_mark: Callable[[], None] = lambda: None

    def follow(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Calls():
                    with self._timing(step):
                        for call in step.calls:
                            self.make(call)
                            self._keep_pace(step.seconds_each)
                            self._check()
                case Loop():
                    self._repeat(step)
                case Choice(condition, if_true, if_false):
                    self.follow(if_true if self._is_true(condition) else if_false)

    def make(self, call: script.DeviceCall) -> None:
        match call:
            case KernelStart(function, blocks, arguments, shared_bytes):
                self._device.launch(function, blocks, list(map(self._argument, arguments)), shared_bytes)
            case Fill(memory):
                self._device.zero(self._pointer(memory))
            case RoutineCall(binding, name, integers):
                getattr(binding, name)(*map(self._value, integers))
            case PythonCall(queue, pointers):
                queue(*map(self._pointer, pointers))

    @contextlib.contextmanager
    def _timing(self, step: Calls) -> Iterator[None]:
        """The host waits on both sides, so each time includes that of launching."""
        if self._stopwatch is None:
            yield
            return
        self._device.event()()
        with self._stopwatch.timing(step.launch):
            yield
            self._device.event()()

    def _keep_pace(self, seconds: float) -> None:
        self._seconds_queued += seconds
        if self._seconds_queued >= script.SECONDS_PER_WAIT:
            self._wait_for_mark()
            self._wait_for_mark, self._seconds_queued = self._device.event(), 0.0

    def _repeat(self, loop: Loop) -> None:
        for register, first, _ in loop.cursors:
            self._registers[split(register)[0]] = self._value(first)
        for _ in range(loop.turns):
            self.follow(loop.body)
            for register, _, step in loop.cursors:
                self._registers[split(register)[0]] += step

    def _is_true(self, condition: Pointer) -> bool:
        self._device.download(self._flag.byte, self._pointer(condition))
        self._device.event()()
        self._check()
        return bool(self._flag.byte[0])

    def _argument(self, argument: Argument) -> Argument:
        if isinstance(argument, Tensor):
            return Tensor(self._pointer(argument.pointer), argument.dtype)
        return self._pointer(argument) if isinstance(argument, Pointer) else self._value(argument)

    def _pointer(self, pointer: Pointer) -> Pointer:
        start = self._value(pointer.start)
        return Pointer(start, pointer.nbytes, self._value(pointer.address) - start)

    def _value(self, placeholder: int) -> int:
        register, offset = split(placeholder)
        return self._registers[register] + offset
