"""Writes a kernel of sweeps. A team of threads goes over its steps once for each round of totals that it needs."""

from collections.abc import Iterator
from typing import cast

from gradwire_server.backends.cuda.render.nests import NestWriter, Total
from gradwire_server.compiler.kernel import Instruction, Kernel


class SweepWriter(NestWriter):
    resident_blocks = 2

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.kind = "sweeps"
        ended: list[int] = []  # for each instruction, the sweeps that must end before it is known
        self._totals_by_sweep: dict[int, list[Total]] = {0: []}
        for number, (name, _, arguments, attribute) in enumerate(kernel.body):
            sweep = max((ended[each] for each in arguments), default=0)
            ended.append(sweep + (name == "total"))
            if name == "total":
                combine, _ = cast(tuple[str, object], attribute)
                self._totals_by_sweep.setdefault(sweep, []).append(Total(f"total{number}", arguments[0], combine))
        self._ended = ended
        reduced = set(self._loops.reduced)
        self._at_each_step = [each for each in kernel.outputs if kernel.moving_loops(each.element) & reduced]
        self._sweeps = 1 + max([*self._totals_by_sweep, *[ended[each.value] for each in self._at_each_step]])
        self.geometry = self._loops._replace(totals=len(self._totals_by_sweep[0]), sweeps=self._sweeps)

    def _reduction(self) -> Iterator[str]:
        yield from self._team()
        for sweep in range(self._sweeps):
            stores = [each for each in self._at_each_step if self._ended[each.value] == sweep]
            yield from self._sweep(self._totals_by_sweep.get(sweep, []), stores)
        if self._sweeps == 1:
            yield from self._merged_segments(self._totals_by_sweep[0])
        if once := [each for each in self._kernel.outputs if each not in self._at_each_step]:
            self._packs_in = self._packs_out = {}
            definitions = self._definitions(self._needed(each.value for each in once))
            yield from self._by_the_leader([*definitions, *[self._store(each, f"v{each.value:d}") for each in once]])

    def _value(self, instruction: Instruction) -> str:
        if instruction.name == "total":
            return f"total{self._kernel.body.index(instruction)}.lanes[{self._total_lane}]"
        return super()._value(instruction)
