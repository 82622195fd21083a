"""The native code that walks a table, without the GIL.

A table is a list of instructions in 64-bit words. Each has its opcode, its number of operands, and for each operand a
register and an offset. The walker adds those up into a frame, and then acts on the frame.
"""

import ctypes
import enum
import functools
import time
from collections.abc import Callable

from gradwire_server.backends.cpu.codegen.ir import Module
from gradwire_server.backends.cpu.codegen.jit import MachineCode
from gradwire_server.backends.cpu.codegen.processor import host_processor

# Every function is called with this many 64-bit integers. On x86-64 and 64-bit Arm, Linux gives each integer or
# pointer argument a register or an 8-byte slot of its own, and the caller clears them away. So a function reads the
# low bytes of those that it has, and never sees the rest.
MAX_ARGUMENTS = 24


class Opcode(enum.IntEnum):
    """With the operands that each takes."""

    CALL = 0  # a C function that returns a status, and its arguments; any more operands are data that they point at
    SET = 1  # the number of a register, and its new value
    LOAD = 2  # the number of a register, and the address of a byte for it
    JUMP = 3  # a position, and a value; it jumps if that is positive
    LEAVE = 4  # anything that Python is to find in the frame


class State(ctypes.Structure):
    _fields_ = (
        ("position", ctypes.c_int64),  # of the next instruction
        ("status", ctypes.c_int32),  # of the last call
    )


def walk(table: int, registers: int, frame: int, state: State, seconds: float) -> Opcode:
    """Goes on from `state`, and gives the last opcode that it acted on. The first three are addresses.

    It returns at a LEAVE, after a call that fails, and after the first call that ends `seconds` or more from now.
    """
    due = time.clock_gettime_ns(time.CLOCK_MONOTONIC) + int(1e9 * seconds)
    return Opcode(_compiled()(table, registers, frame, ctypes.addressof(state), _clock(), due))


@functools.cache
def _clock() -> ctypes.c_void_p:
    return ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p)


@functools.cache
def _compiled() -> Callable[..., int]:
    module = Module(host_processor())
    module.definitions["walk"] = _text()
    code = MachineCode(module)
    function = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5, ctypes.c_int64)(code.address("walk"))
    function.code = code  # type: ignore[attr-defined]  # so that it lives as long as the function
    return function


def _text() -> str:
    numbers = range(1, 1 + MAX_ARGUMENTS)
    loads = "\n".join(f"%p{n} = getelementptr i64, ptr %frame, i64 {n}\n%a{n} = load i64, ptr %p{n}" for n in numbers)
    return f"""
define i64 @walk(ptr %table, ptr %registers, ptr %frame, ptr %state, ptr %clock, i64 %due) #0 {{
entry:
  %now = alloca [2 x i64]
  %now.nanoseconds = getelementptr i64, ptr %now, i64 1
  %state.status = getelementptr i64, ptr %state, i64 1
  %frame.second = getelementptr i64, ptr %frame, i64 1
  br label %fetch

fetch:
  %position = load i64, ptr %state
  %instruction = getelementptr i64, ptr %table, i64 %position
  %opcode = load i64, ptr %instruction
  %count.at = getelementptr i64, ptr %instruction, i64 1
  %count = load i64, ptr %count.at
  %pairs = add i64 %count, 1
  %length = shl i64 %pairs, 1
  %following = add i64 %position, %length
  store i64 %following, ptr %state
  br label %operand

operand:  ; every instruction has at least one
  %done = phi i64 [0, %fetch], [%number, %operand]
  %number = add i64 %done, 1
  %register.at = getelementptr [2 x i64], ptr %instruction, i64 %number, i64 0
  %offset.at = getelementptr [2 x i64], ptr %instruction, i64 %number, i64 1
  %register = load i64, ptr %register.at
  %offset = load i64, ptr %offset.at
  %base.at = getelementptr i64, ptr %registers, i64 %register
  %base = load i64, ptr %base.at
  %value = add i64 %base, %offset
  %value.at = getelementptr i64, ptr %frame, i64 %done
  store i64 %value, ptr %value.at
  %more = icmp slt i64 %number, %count
  br i1 %more, label %operand, label %act

act:
  %first = load i64, ptr %frame
  %second = load i64, ptr %frame.second
  %target = getelementptr i64, ptr %registers, i64 %first
  switch i64 %opcode, label %leave [
    i64 {Opcode.CALL:d}, label %call
    i64 {Opcode.SET:d}, label %set
    i64 {Opcode.LOAD:d}, label %load
    i64 {Opcode.JUMP:d}, label %jump
  ]

call:
  {loads}
  %function = inttoptr i64 %first to ptr
  %status = call i32 %function({", ".join(f"i64 %a{n}" for n in numbers)})
  store i32 %status, ptr %state.status
  call i32 %clock(i32 {time.CLOCK_MONOTONIC:d}, ptr %now)
  %seconds = load i64, ptr %now
  %nanoseconds = load i64, ptr %now.nanoseconds
  %whole = mul i64 %seconds, 1000000000
  %time = add i64 %whole, %nanoseconds
  %failed = icmp ne i32 %status, 0
  %late = icmp sge i64 %time, %due
  %stop = or i1 %failed, %late
  br i1 %stop, label %leave, label %fetch

set:
  store i64 %second, ptr %target
  br label %fetch

load:
  %byte.at = inttoptr i64 %second to ptr
  %byte = load i8, ptr %byte.at
  %word = zext i8 %byte to i64
  store i64 %word, ptr %target
  br label %fetch

jump:
  %positive = icmp sgt i64 %second, 0
  %next = select i1 %positive, i64 %first, i64 %following
  store i64 %next, ptr %state
  br label %fetch

leave:
  ret i64 %opcode
}}"""
