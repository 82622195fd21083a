"""A script packed for the walker, as calls of the C functions of CUDA's driver and libraries."""

import array
from collections.abc import Callable, Sequence

from gradwire_proto.codec import DTYPE_CODES
from gradwire_server.backends.cuda.device import Argument, CFunction, Driver, Tensor
from gradwire_server.backends.cuda.launching import script
from gradwire_server.backends.cuda.launching.one_by_one import Flag
from gradwire_server.backends.cuda.launching.recording import Registers, RoutineCall, split
from gradwire_server.backends.cuda.launching.script import Calls, Choice, Fill, KernelStart, Loop, PythonCall, Step
from gradwire_server.backends.cuda.launching.walker import MAX_ARGUMENTS, Opcode, State, walk
from gradwire_server.backends.cuda.pointer import Pointer
from gradwire_server.backends.cuda.sources import THREADS

# The walker returns to Python this often, to learn whether the call should stop.
_SECONDS_PER_CHECK = 0.025
# Short calls are counted as queued in groups of about this long, which keeps the table small.
_SECONDS_PER_COUNT = script.SECONDS_PER_WAIT / 4
_WORD_BYTES = 8
_LAUNCH_OPERANDS = 12  # cuLaunchKernel and its arguments
_END = -1  # the operand of the last LEAVE


class Table:
    """Any number of threads may walk it at once."""

    def __init__(self, steps: Sequence[Step], registers: Registers, driver: Driver, flag: Flag) -> None:
        self._driver, self._registers, self._flag = driver, registers, flag
        self._words = array.array("q")
        self._frame_words = 1 + MAX_ARGUMENTS
        self._python_calls: list[PythonCall] = []
        self._status_checks: dict[int, Callable[[int], None]] = {}  # by the function's address
        self._stream, self._event = registers.filled_by(driver.stream), registers.filled_by(driver.event)
        self._frame, self._nanoseconds_queued = registers.new(), registers.new()
        self._add_steps(steps)  # nothing follows, so its last calls need not be counted
        self._add(Opcode.LEAVE, _END)
        self.nbytes = _WORD_BYTES * len(self._words)

    def walk(
        self, registers: "array.array[int]", in_python: Callable[[PythonCall], None], check: Callable[[], None]
    ) -> None:
        frame, state = array.array("q", bytes(_WORD_BYTES * self._frame_words)), State()
        addresses = [each.buffer_info()[0] for each in (self._words, registers, frame)]
        registers[split(self._frame)[0]] = addresses[2]
        while True:
            opcode = walk(addresses[0], addresses[1], addresses[2], state, _SECONDS_PER_CHECK)
            if opcode is Opcode.CALL:
                self._status_checks[frame[0]](state.status)
            elif frame[0] == _END:
                return
            else:
                in_python(self._python_calls[frame[0]])
            check()

    def _add_body(self, steps: Sequence[Step]) -> None:
        if uncounted := self._add_steps(steps):
            self._add_pacing(uncounted)

    def _add_steps(self, steps: Sequence[Step]) -> float:
        """Gives the seconds of the calls that have yet to be counted as queued."""
        seconds = 0.0
        for step in steps:
            if isinstance(step, Calls):
                for call in step.calls:
                    self._add_call(call)
                    seconds += step.seconds_each
                    if seconds >= _SECONDS_PER_COUNT:
                        self._add_pacing(seconds)
                        seconds = 0.0
            elif isinstance(step, Loop):
                self._add_loop(step)
            else:
                self._add_choice(step)
        return seconds

    def _add_call(self, call: script.DeviceCall) -> None:
        match call:
            case KernelStart():
                self._add_kernel(call)
            case Fill(memory):
                self._call_driver("cuMemsetD8Async", memory.address, 0, memory.nbytes, self._stream)
            case RoutineCall():
                assert len(call.arguments) <= MAX_ARGUMENTS
                self._call(self._driver.routine(call), *call.arguments)
            case PythonCall():
                self._add(Opcode.LEAVE, len(self._python_calls))
                self._python_calls.append(call)

    def _add_kernel(self, start: KernelStart) -> None:
        """The driver takes a list of the parameters' addresses. That list follows in the frame, and then they do."""
        handle, arguments = self._driver.kernel(start.function, start.arguments)
        the_list = self._frame + _WORD_BYTES * _LAUNCH_OPERANDS
        addresses: list[int] = []
        parameters: list[int] = []
        for argument in arguments:
            addresses.append(the_list + _WORD_BYTES * (len(arguments) + len(parameters)))
            parameters += _words_of(argument)
        shape = start.blocks, 1, 1, THREADS, 1, 1, start.shared_bytes
        self._call_driver("cuLaunchKernel", handle, *shape, self._stream, the_list, 0, *addresses, *parameters)

    def _add_loop(self, loop: Loop) -> None:
        turns_left = self._registers.new()
        self._set(turns_left, loop.turns)
        for cursor in loop.cursors:
            self._set(cursor.register, cursor.first)
        to_test = self._add_jump(1)
        top = len(self._words)
        self._add_body(loop.body)
        for cursor in loop.cursors:
            self._set(cursor.register, cursor.register + cursor.step)
        self._set(turns_left, turns_left - 1)
        self._land(to_test)
        self._add(Opcode.JUMP, top, turns_left)

    def _add_choice(self, choice: Choice) -> None:
        """The host must wait for the GPU to learn which way to go."""
        flag, condition = self._registers.filled_by(self._flag.address), self._registers.new()
        self._call_driver("cuMemcpyDtoHAsync_v2", flag, choice.condition.address, 1, self._stream)
        self._call_driver("cuEventRecord", self._event, self._stream)
        self._call_driver("cuEventSynchronize", self._event)
        self._add(Opcode.LOAD, split(condition)[0], flag)
        to_true = self._add_jump(condition)
        self._add_body(choice.if_false)
        to_end = self._add_jump(1)
        self._land(to_true)
        self._add_body(choice.if_true)
        self._land(to_end)

    def _add_pacing(self, seconds: float) -> None:
        """Counts some work as queued. Once there is enough, it waits for the last mark and leaves a new one."""
        queued = self._nanoseconds_queued
        self._set(queued, queued + int(1e9 * min(seconds, script.SECONDS_PER_WAIT)))
        to_wait = self._add_jump(queued + 1 - int(1e9 * script.SECONDS_PER_WAIT))
        to_end = self._add_jump(1)
        self._land(to_wait)
        self._call_driver("cuEventSynchronize", self._event)
        self._call_driver("cuEventRecord", self._event, self._stream)
        self._set(queued, 0)
        self._land(to_end)

    def _add_jump(self, if_positive: int) -> int:
        """A jump forwards. It gives the word that `_land` is to fill with the position."""
        self._add(Opcode.JUMP, 0, if_positive)
        return len(self._words) - 3

    def _land(self, jump: int) -> None:
        self._words[jump] = len(self._words)

    def _set(self, register: int, value: int) -> None:
        self._add(Opcode.SET, split(register)[0], value)

    def _call_driver(self, name: str, *operands: int) -> None:
        self._call(self._driver.function(name), *operands)

    def _call(self, function: CFunction, *operands: int) -> None:
        self._status_checks[function.address] = function.check_status
        self._add(Opcode.CALL, function.address, *operands)

    def _add(self, opcode: Opcode, *operands: int) -> None:
        self._frame_words = max(self._frame_words, len(operands))
        self._words.extend([opcode, len(operands), *[word for operand in operands for word in split(operand)]])


def _words_of(argument: Argument) -> tuple[int, ...]:
    if isinstance(argument, Tensor):
        return argument.pointer.address, DTYPE_CODES[argument.dtype]  # as Tensor in tensor.cuh
    return (argument.address if isinstance(argument, Pointer) else argument,)
