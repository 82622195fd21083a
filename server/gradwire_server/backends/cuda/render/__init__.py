"""Writes kernels as CUDA C, over generated.cuh. Only integers, and names from our own tables, reach the text.

Each form of kernel has a writer, which also says how its launches are laid over the GPU's threads.
"""

import hashlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gradwire_server.backends.cuda.loops import Geometry
from gradwire_server.backends.cuda.render.nests import NestWriter
from gradwire_server.backends.cuda.render.pairs import PairWriter
from gradwire_server.backends.cuda.render.rows import RowWriter
from gradwire_server.backends.cuda.render.sweeps import SweepWriter
from gradwire_server.backends.cuda.render.text import Writer, indented
from gradwire_server.backends.cuda.render.turns import TurnWriter
from gradwire_server.backends.cuda.sources import Source
from gradwire_server.compiler.kernel import Form, Kernel

_WRITERS: dict[Form, Callable[[Kernel], Writer]] = {
    Form.NEST: NestWriter,
    Form.SWEEPS: SweepWriter,
    Form.ROWS: RowWriter,
    Form.PAIRS: PairWriter,
    Form.TURNS: TurnWriter,
}


class Rendered(NamedTuple):
    name: str
    text: str
    loops: Geometry
    parameters: int


def render(kernel: Kernel) -> Rendered:
    writer = _WRITERS[kernel.form](kernel)
    parameters = list(writer.parameters())
    rest = f"({', '.join(parameters)}) {{\n{indented(writer.lines())}}}\n"
    name = f"{writer.kind}_{hashlib.sha256(rest.encode()).hexdigest()[:20]}"
    macro = f"RESIDENT({writer.resident_blocks:d})" if writer.resident_blocks else "GENERATED"
    return Rendered(name, f"{macro} {name}{rest}", writer.geometry, len(parameters))


def geometry_of(kernel: Kernel) -> Geometry:
    return _WRITERS[kernel.form](kernel).geometry


def source_of(kernels: Iterable[Rendered]) -> Source:
    return Source("generated.cuh", {kernel.name: kernel.text for kernel in kernels})
