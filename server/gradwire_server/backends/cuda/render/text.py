"""What the writers of all forms share: a kernel's parameters, and the text of its instructions and elements."""

import abc
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import cast

from gradwire_server.backends.cuda import instructions
from gradwire_server.backends.cuda.instructions import stored_type_of, type_of
from gradwire_server.backends.cuda.loops import Geometry
from gradwire_server.compiler.kernel import Element, Instruction, Kernel, Output


class Writer(abc.ABC):
    """In the text, loop k has the size nk and the index ik, operand k is at pk, and instruction k gives vk."""

    kind: str  # the start of the kernel's name
    geometry: Geometry
    resident_blocks: int | None = 1  # how many must fit a multiprocessor, or None to leave that to the compiler

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    @abc.abstractmethod
    def lines(self) -> Iterator[str]:
        """The kernel's body."""

    def parameters(self) -> Iterator[str]:
        kernel = self._kernel
        written = {output.element.operand for output in kernel.outputs}
        yield from (f"Index n{loop}" for loop, size in enumerate(kernel.sizes) if size is None)
        for number, (dtype, strides) in enumerate(kernel.operands):
            yield f"{'' if number in written else 'const '}{stored_type_of(dtype)}* __restrict__ p{number}"
            yield from (f"Index s{number}_{axis}" for axis, stride in enumerate(strides) if stride is None)
        yield from (f"Index integer{number}" for number in range(kernel.integers))

    def _literal_sizes(self) -> Iterator[str]:
        for loop, size in enumerate(self._kernel.sizes):
            if size is not None:
                yield f"const Index n{loop} = {size:d};"

    def _definitions(self, numbers: Iterable[int]) -> Iterator[str]:
        for number in numbers:
            instruction = self._kernel.body[number]
            yield f"const {type_of(instruction.dtype)} v{number} = {self._value(instruction)};"

    def _ready_outputs(self) -> dict[int, list[int]]:
        """The outputs that can go out after each instruction. One that goes at once frees its register."""
        ready = defaultdict(list)
        for number, output in enumerate(self._kernel.outputs):
            ready[max(output.value, output.picked or 0)].append(number)
        return ready

    def _name(self, number: int) -> str:
        return f"v{number:d}"

    def _value(self, instruction: Instruction) -> str:
        name, dtype, arguments, attribute = instruction
        values = list(map(self._name, arguments))
        match name:
            case "constant":
                return instructions.constant(cast(int, attribute), dtype)
            case "index":
                return f"{type_of(dtype)}({self._index(cast(int, attribute))})"
            case "integer":
                return f"{type_of(dtype)}(integer{attribute:d})"
            case "load":
                return self._guarded(cast(Element, attribute), self._loaded(cast(Element, attribute)), values)
            case "gather":
                element = cast(Element, attribute)
                return self._guarded(element, self._picked(element, arguments[0]), values[1:])
            case "term":
                instruction = instruction._replace(name="multiply")
            case "add" if self._kernel.body[arguments[1]].name == "term":
                return self._combined("add", values[0], arguments[1])
        return instructions.expression(instruction, values, self._kernel.body[arguments[0]].dtype)

    def _guarded(self, element: Element, value: str, guards: list[str]) -> str:
        return f"{' && '.join(guards)} ? {value} : 0" if guards else value

    def _combined(self, combine: str, total: str, number: int) -> str:
        """A total with an instruction's value taken in."""
        name, dtype, arguments, _ = self._kernel.body[number]
        if combine == "add" and name == "term":
            return f"fma({self._name(arguments[0])}, {self._name(arguments[1])}, {total})"
        return f"{instructions.combiner(combine, dtype)}()({total}, {self._name(number)})"

    def _combiner(self, output: Output) -> str:
        return instructions.combiner(cast(str, output.combine), self._kernel.body[output.value].dtype)

    def _identity(self, output: Output) -> str:
        return instructions.identity(cast(str, output.combine), self._kernel.body[output.value].dtype)

    def _type(self, output: Output) -> str:
        return type_of(self._kernel.body[output.value].dtype)

    def _store(self, output: Output, value: str) -> str:
        if output.picked is not None:
            name = {"add": "add_atomically", "maximum": "raise_atomically"}[cast(str, output.combine)]
            return f"{name}(&{self._picked(output.element, output.picked)}, {value});"
        target = self._stored(output.element)
        if output.accumulate:
            value = f"{self._combiner(output)}()({self._type(output)}({target}), {value})"
        return f"{target} = {value};"

    def _loaded(self, element: Element) -> str:
        return self._in_memory(element)

    def _stored(self, element: Element) -> str:
        return self._in_memory(element)

    def _in_memory(self, element: Element) -> str:
        return f"p{element.operand:d}[{self._offset(element, map(self._index, range(len(self._kernel.sizes))))}]"

    def _picked(self, element: Element, position: int) -> str:
        loops = range(len(self._kernel.sizes))
        picked = f"{self._name(position)} * {self._stride(element.operand, len(loops))}"
        return f"p{element.operand:d}[{self._offset(element, map(self._index, loops))} + {picked}]"

    def _offset(self, element: Element, indices: Iterable[str]) -> str:
        """Given the index in each loop."""
        strides, terms = self._kernel.operands[element.operand].strides, []
        for axis, index in enumerate([*indices, *[f"Index({at:d})" if at else "" for at in element.at]]):
            # A reduction's result is written outside its reduced loops, so their indices must not appear.
            if index and strides[axis] != 0:
                terms.append(f"{index} * {self._stride(element.operand, axis)}")
        return " + ".join(terms) or "0"

    def _stride(self, operand: int, axis: int) -> str:
        stride = self._kernel.operands[operand].strides[axis]
        return f"s{operand:d}_{axis:d}" if stride is None else f"{stride:d}"

    def _index(self, loop: int) -> str:
        return f"i{loop:d}"


class SharedMemory:
    """Hands out a block's shared memory."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.declarations: list[str] = []

    def take(self, name: str, kind: str, nbytes: int) -> None:
        self.declarations.append(f"{kind}* const {name} = shared_at<{kind}>({self.nbytes:d});")
        self.nbytes += -(-nbytes // 16) * 16


def indented(lines: Iterable[str]) -> str:
    text, depth = [], 1
    for line in lines:
        depth -= line == "}"
        text.append(f"{'  ' * depth}{line}\n")
        depth += line.endswith("{")
    return "".join(text)
