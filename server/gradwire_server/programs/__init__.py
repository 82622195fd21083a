"""Whole losses. A program is compiled to one list of instructions, forward and then backward, before any of it runs."""

from gradwire_server.programs.compiler import compile_program
from gradwire_server.programs.graph import Machine, storage_dtype
from gradwire_server.programs.schedule import Schedule

__all__ = ["Machine", "Schedule", "compile_program", "storage_dtype"]
