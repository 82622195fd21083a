"""Writes a loop's kernel. Each thread takes one item through all the turns, with its carries in registers."""

from collections.abc import Iterator

from gradwire_server.backends.cuda.instructions import type_of
from gradwire_server.backends.cuda.loops import Items
from gradwire_server.backends.cuda.render.text import Writer
from gradwire_server.compiler.kernel import ITEM, TURN, Instruction, Kernel


class TurnWriter(Writer):
    kind = "turns"

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.geometry = Items(kernel.sizes[ITEM])

    def lines(self) -> Iterator[str]:
        body, outputs, ready = self._kernel.body, self._kernel.outputs, self._ready_outputs()
        varying = [TURN in loops for loops in self._kernel.dependencies()]
        carries = {number: output for number, output in enumerate(outputs) if output.combine}
        firsts = {each.attribute: f"v{each.arguments[0]}" for each in body if each.name == "carry"}
        yield from self._literal_sizes()
        yield f"FOR_EACH_IN_GRID(i{ITEM}, n{ITEM}) {{"
        yield from self._definitions(number for number, varies in enumerate(varying) if not varies)
        for number, output in carries.items():
            yield f"{type_of(body[output.value].dtype)} carry{number} = {firsts.get(number, '{}')};"
        yield "#pragma unroll 1"
        yield f"for (Index i{TURN} = 0; i{TURN} < n{TURN}; ++i{TURN}) {{"
        for number, varies in enumerate(varying):
            if varies:
                yield from self._definitions([number])
            yield from (
                self._store(outputs[n], f"v{outputs[n].value}") for n in ready.get(number, ()) if n not in carries
            )
        yield from (f"carry{number} = v{output.value};" for number, output in carries.items())
        yield "}"
        yield from (self._store(output, f"carry{number}") for number, output in carries.items())
        yield "}"

    def _value(self, instruction: Instruction) -> str:
        return f"carry{instruction.attribute:d}" if instruction.name == "carry" else super()._value(instruction)
