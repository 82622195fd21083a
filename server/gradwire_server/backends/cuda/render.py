"""Writes a kernel as CUDA C, over generated.cuh. Only integers, and names from our own tables, reach the text."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

from gradwire_server.backends.cuda import instructions
from gradwire_server.backends.cuda.instructions import stored_type_of, type_of
from gradwire_server.backends.cuda.loops import Loops, reduced_loops
from gradwire_server.backends.cuda.sources import Source
from gradwire_server.compiler.kernel import Element, Instruction, Kernel, Output

_RUN = 32  # the steps that a thread combines by themselves, before they join its total
_REDUCTION_PARAMETERS = ("Index team_size", "Index segments", "u64* partials", "u32* arrivals")


class Rendered(NamedTuple):
    name: str
    text: str
    loops: Loops
    parameters: int


def render(kernel: Kernel) -> Rendered:
    """Its parameters are the launch's arguments. A reduction then takes its grid's, its partials and its arrivals."""
    writer = _Writer(kernel, loops := Loops.of(kernel))
    kind = "map" if not loops.reduced else "reduce_rows" if loops.along_rows else "reduce_columns"
    body = _indented(writer.reduction() if loops.reduced else writer.map())
    parameters = list(writer.parameters())
    rest = f"({', '.join(parameters)}) {{\n{body}}}\n"
    name = f"{kind}_{hashlib.sha256(rest.encode()).hexdigest()[:20]}"
    return Rendered(name, f"GENERATED {name}{rest}", loops, len(parameters))


def source_of(kernels: Iterable[Rendered]) -> Source:
    return Source("generated.cuh", {kernel.name: kernel.text for kernel in kernels})


class _Writer:
    """In the text, loop k has the size nk and the index ik, operand k is at pk, and instruction k gives vk."""

    def __init__(self, kernel: Kernel, loops: Loops) -> None:
        self._kernel = kernel
        self._loops = loops
        self._totals = [output for output in kernel.outputs if reduced_loops(kernel, output)]
        self._stores = [output for output in kernel.outputs if not reduced_loops(kernel, output)]
        # The elements that move as vectors, each with its variable.
        loads = [cast(Element, each.attribute) for each in kernel.body if each.name == "load" and not each.arguments]
        self._loaded = self._packs("in", loads)
        self._stored = self._packs("out", [output.element for output in self._stores if not output.accumulate])

    def parameters(self) -> Iterator[str]:
        kernel = self._kernel
        written = {output.element.operand for output in kernel.outputs}
        yield from (f"Index n{loop}" for loop, size in enumerate(kernel.sizes) if size is None)
        for number, (dtype, strides) in enumerate(kernel.operands):
            yield f"{'' if number in written else 'const '}{stored_type_of(dtype)}* __restrict__ p{number}"
            yield from (f"Index s{number}_{axis}" for axis, stride in enumerate(strides) if stride is None)
        yield from (f"Index integer{number}" for number in range(kernel.integers))
        if self._totals:
            yield from _REDUCTION_PARAMETERS

    def map(self) -> Iterator[str]:
        yield from self._extents()
        yield "#pragma unroll 1"
        yield f"FOR_EACH_IN_GRID(position, {self._product(self._loops.kept)}) {{"
        yield from self._indices(self._loops.kept, "position")
        yield from self._step()
        yield "}"

    def reduction(self) -> Iterator[str]:
        loops, totals = self._loops, [f"total{number}" for number in range(len(self._totals))]
        yield from self._extents()
        yield f"const Team team({int(loops.along_rows)}, {self._product(loops.kept)}, team_size, segments);"
        yield f"const Index steps = team.active ? {self._product(loops.reduced)} : 0;"
        yield from self._indices(loops.kept, "team.position")
        for total, output in zip(totals, self._totals, strict=True):
            dtype, combine = self._kernel.body[output.value].dtype, cast(str, output.combine)
            kind = (
                f"{type_of(dtype)}, {instructions.combiner(combine, dtype)}, {1 if loops.along_rows else loops.lanes}"
            )
            yield f"Total<{kind}> {total}({instructions.identity(combine, dtype)});"

        yield "for (Index step = team.first_step(); step < steps;) {"
        yield "#pragma unroll 1"
        yield f"for (int turn = 0; turn < {_RUN} && step < steps; ++turn, step += team.stride()) {{"
        yield from self._indices(loops.reduced, "step")
        yield from self._step()
        yield "}"
        yield from (f"{total}.end_run();" for total in totals)
        yield "}"

        yield from (f"{total}.merge(team);" for total in totals)
        yield "if (segments > 1) {"
        yield from (f"{total}.leave(team, partials, {number});" for number, total in enumerate(totals))
        yield "if (!team.arrives_last(arrivals)) return;"
        yield from (f"{total}.gather(team, partials, {number});" for number, total in enumerate(totals))
        yield "}"

        yield "if (!team.leads()) return;"
        yield "FOR_EACH_LANE(lane, 1, 1) {" if loops.along_rows else f"FOR_EACH_LANE(lane, {loops.lanes}, count) {{"
        for total, output in zip(totals, self._totals, strict=True):
            yield self._store(output, f"{total}.lanes[lane]")
        yield "}"

    def _extents(self) -> Iterator[str]:
        lanes = self._loops.lanes
        for loop, size in enumerate(self._kernel.sizes):
            if size is not None:
                yield f"const Index n{loop} = {size:d};"
        yield f"const Index packs = (n{self._loops.last} + {lanes - 1}) / {lanes};"

    def _extent(self, loop: int) -> str:
        return "packs" if loop == self._loops.last else f"n{loop}"

    def _product(self, loops: tuple[int, ...]) -> str:
        return " * ".join(map(self._extent, loops)) or "1"

    def _indices(self, loops: tuple[int, ...], flat: str) -> Iterator[str]:
        """Takes a flat index apart. Along the last loop it finds the pack's first index, and its count of lanes."""
        for loop in reversed(loops):
            index = flat if loop == loops[0] else f"{flat} % {self._extent(loop)}"
            if loop == self._loops.last:
                lanes = self._loops.lanes
                yield f"const Index i{loop} = {index} * {lanes};"
                yield f"const int count = n{loop} - i{loop} < {lanes} ? int(n{loop} - i{loop}) : {lanes};"
            else:
                yield f"const Index i{loop} = {index};"
            flat = f"{flat} / {self._extent(loop)}"

    def _step(self) -> Iterator[str]:
        lanes = self._loops.lanes
        for element, pack in self._loaded.items():
            yield f"const auto {pack} = load_pack<{lanes}>(p{element.operand} + ({self._offset(element)}), count);"
        for element, pack in self._stored.items():
            yield f"Pack<{stored_type_of(self._kernel.operands[element.operand].dtype)}, {lanes}> {pack} = {{}};"
        yield f"FOR_EACH_LANE(lane, {lanes}, count) {{"
        for number, instruction in enumerate(self._kernel.body):
            yield f"const {type_of(instruction.dtype)} v{number} = {self._value(instruction)};"
        for output in self._stores:
            yield self._store(output, f"v{output.value:d}")
        for number, output in enumerate(self._totals):
            yield f"total{number}.take({0 if self._loops.along_rows else 'lane'}, v{output.value:d});"
        yield "}"
        for element, pack in self._stored.items():
            yield f"store_pack(p{element.operand} + ({self._offset(element)}), count, {pack});"

    def _value(self, instruction: Instruction) -> str:
        name, dtype, arguments, attribute = instruction
        match name:
            case "constant":
                return instructions.constant(cast(int, attribute), dtype)
            case "index":
                return f"{type_of(dtype)}({self._index(cast(int, attribute), lane=True)})"
            case "integer":
                return f"{type_of(dtype)}(integer{attribute:d})"
            case "load":
                value = self._element(cast(Element, attribute), self._loaded)
                return f"v{arguments[0]:d} ? {value} : 0" if arguments else value
            case "gather":
                value = self._picked(cast(Element, attribute), arguments[0])
                return f"v{arguments[1]:d} ? {value} : 0" if arguments[1:] else value
        values = [f"v{argument:d}" for argument in arguments]
        return instructions.expression(instruction, values, self._kernel.body[arguments[0]].dtype)

    def _store(self, output: Output, value: str) -> str:
        if output.picked is not None:
            name = {"add": "add_atomically", "maximum": "raise_atomically"}[cast(str, output.combine)]
            return f"{name}(&{self._picked(output.element, output.picked)}, {value});"
        target = self._element(output.element, self._stored)
        if output.accumulate:
            dtype = self._kernel.body[output.value].dtype
            value = f"{instructions.combiner(cast(str, output.combine), dtype)}()({type_of(dtype)}({target}), {value})"
        return f"{target} = {value};"

    def _element(self, element: Element, packs: dict[Element, str]) -> str:
        if element in packs:
            return f"{packs[element]}.lanes[lane]"
        return f"p{element.operand:d}[{self._offset(element, lane=True)}]"

    def _picked(self, element: Element, position: int) -> str:
        operand, axis = element.operand, len(self._kernel.sizes)
        stride = self._kernel.operands[operand].strides[axis]
        step = f"s{operand:d}_{axis:d}" if stride is None else f"{stride:d}"
        return f"p{operand:d}[{self._offset(element, lane=True)} + v{position:d} * {step}]"

    def _offset(self, element: Element, *, lane: bool = False) -> str:
        indices = [self._index(loop, lane=lane) for loop in range(len(self._kernel.sizes))]
        indices += [f"Index({at:d})" for at in element.at]
        strides, terms = self._kernel.operands[element.operand].strides, []
        for axis, (index, stride) in enumerate(zip(indices, strides, strict=True)):
            # A reduction's result is written outside its reduced loops, so their indices must not appear.
            if stride != 0:
                terms.append(f"{index} * s{element.operand}_{axis}" if stride is None else f"{index} * {stride:d}")
        return " + ".join(terms) or "0"

    def _index(self, loop: int, *, lane: bool) -> str:
        return f"(i{loop} + lane)" if lane and loop == self._loops.last else f"i{loop:d}"

    def _packs(self, prefix: str, elements: Iterable[Element]) -> dict[Element, str]:
        operands, last = self._kernel.operands, self._loops.last
        packed = [each for each in elements if self._loops.lanes > 1 and operands[each.operand].strides[last] == 1]
        return {element: f"{prefix}{number}" for number, element in enumerate(dict.fromkeys(packed))}


def _indented(lines: Iterable[str]) -> str:
    text, depth = [], 1
    for line in lines:
        depth -= line == "}"
        text.append(f"{'  ' * depth}{line}\n")
        depth += line.endswith("{")
    return "".join(text)
