"""What a frame is doing now."""

import dis
import functools
from types import CodeType, FrameType

_UNIT_BYTES = 2  # of an instruction, and of each entry of the cache that follows it


@functools.lru_cache(maxsize=1024)
def expression_numbers(code: CodeType) -> list[int]:
    """For each value of a frame's `f_lasti`, a number that stands for the expression in the source.

    `f_lasti` itself will not do: for the same `u[i, j]`, it moves once Python has specialised the instruction.
    """
    numbers: dict[object, int] = {}
    return [numbers.setdefault(span, len(numbers)) for span in code.co_positions() for _ in range(_UNIT_BYTES)]


def is_storing(frame: FrameType) -> bool:
    return _operation(frame).startswith("STORE_")


def has_returned(frame: FrameType) -> bool:
    """A frame that has ended keeps no other sign of whether it returned or raised."""
    return "RETURN" in _operation(frame)


def is_reading_attribute(frame: FrameType) -> bool:
    """By a dot, as opposed to `hasattr` or `getattr`, which reach an object in the same way."""
    return _operation(frame) in ("LOAD_ATTR", "LOAD_METHOD")


def attribute_being_read(frame: FrameType) -> str | None:
    if not is_reading_attribute(frame):
        return None
    return next(str(each.argval) for each in dis.get_instructions(frame.f_code) if each.offset == _offset(frame))


def may_call(frame: FrameType, name: str) -> bool:
    """Whether its code uses this name. A compiled function has no frame of its own to show that it is running."""
    return name in frame.f_code.co_names


def may_look_up(frame: FrameType, name: str) -> bool:
    """Whether its code has this name as a string, as for `hasattr`."""
    return name in frame.f_code.co_consts


def is_in_try_or_with(frame: FrameType) -> bool:
    return bool(frame.f_code.co_exceptiontable) and any(frame.f_lasti in each for each in _covered(frame.f_code))


@functools.lru_cache(maxsize=1024)
def _covered(code: CodeType) -> list[range]:
    return [range(each.start, each.end) for each in dis.Bytecode(code).exception_entries]  # type: ignore[attr-defined]


def _operation(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[_offset(frame)]]


def _offset(frame: FrameType) -> int:
    """That of the running instruction. While it calls a Python function, `f_lasti` may point into its cache."""
    offset = frame.f_lasti
    while dis.opname[frame.f_code.co_code[offset]] == "CACHE":
        offset -= _UNIT_BYTES
    return offset
