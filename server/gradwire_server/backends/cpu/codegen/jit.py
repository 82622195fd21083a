"""Compiles a module of LLVM's text to machine code in this process."""

import functools
import mmap
from typing import Any

import llvmlite.binding as llvm

from gradwire_server.backends import disk_cache
from gradwire_server.backends.cpu.codegen.ir import Module
from gradwire_server.backends.cpu.codegen.processor import Processor

# What LLVM keeps for each engine, and the pages that its sections are rounded up to.
_ENGINE_BYTES = (1 << 15) + 3 * mmap.PAGESIZE
_OPTIONS = {"opt": 1, "reloc": "pic", "codemodel": "small"}


def object_code(module: Module) -> bytes:
    text, processor = str(module), module.processor

    def compiled() -> bytes:
        # A context never frees its types and constants, so each module has its own.
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as parsed:
            return bytes(_shared_machine(processor).emit_object(parsed))

    return disk_cache.cached([text, repr(processor), repr(_OPTIONS), repr(llvm.llvm_version_info)], compiled)


class MachineCode:
    """A module's functions, which stay in memory for as long as this object does."""

    def __init__(self, module: Module) -> None:
        code = object_code(module)
        self.nbytes = 2 * len(code) + _ENGINE_BYTES  # the engine keeps the object file beside the loaded code
        # The engine only links. llvmlite's memory manager keeps the code within reach of its constants.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(module.processor), use_lmm=True)
        self._engine.remove_module(next(iter(self._engine._modules)))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))


def _machine(processor: Processor) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, ",".join(processor.features), **_OPTIONS)


_shared_machine = functools.cache(_machine)
