"""Writes a kernel of pairs. Each thread owns an index on one side, and the block walks the other side in tiles.

A tile's operands pass through shared memory. A total for the thread's own index stays in its registers. A total for a
walked index has a term from every thread. So the threads of a warp take each group of indices in different orders, and
hand these totals on after every step, which takes one shuffle where merging the whole warp would take five.
"""

from collections.abc import Iterator

from gradwire_server.backends.cuda.instructions import type_of
from gradwire_server.backends.cuda.loops import TOTAL_BYTES, Shares
from gradwire_server.backends.cuda.render.text import SharedMemory, Writer
from gradwire_server.backends.cuda.sources import SHARED_BYTES, THREADS
from gradwire_server.compiler.kernel import PAIR_COLUMN, PAIR_ROW, Element, Kernel

_WARP = _TILE = 32
_WARPS = THREADS // _WARP
# So many walked indices are in hand at once. Four neighbouring threads then share each, and fill a sector of a matrix.
_GROUP = 8


class PairWriter(Writer):
    kind = "pairs"

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._own = _own_loop(kernel)
        self._walked = PAIR_ROW + PAIR_COLUMN - self._own
        self._depends = kernel.dependencies()
        totals = {n: kernel.moving_loops(each.element) for n, each in enumerate(kernel.outputs) if each.is_total}
        self._travelling = [number for number, loops in totals.items() if self._walked in loops]
        self._staying = [number for number in totals if number not in self._travelling]
        self._grand = [number for number in self._staying if self._own not in totals[number]]
        self._group = _GROUP if self._travelling else 1

        self._shared = SharedMemory()
        for number in self._travelling:
            dtype = kernel.body[kernel.outputs[number].value].dtype
            self._shared.take(f"sums{number}", type_of(dtype), _WARPS * _TILE * dtype.itemsize)
        self._tiles: dict[Element, int] = {}  # with the number of each one's load
        for number, (name, dtype, guards, element) in enumerate(kernel.body):
            has_room = self._shared.nbytes + _TILE * dtype.itemsize <= SHARED_BYTES
            if name == "load" and not guards and self._depends[number] == {self._walked} and has_room:
                assert isinstance(element, Element)
                self._shared.take(f"tile{number}", type_of(dtype), _TILE * dtype.itemsize)
                self._tiles[element] = number
        self.geometry = Shares(2, max(self._shared.nbytes, THREADS * TOTAL_BYTES))

    def lines(self) -> Iterator[str]:
        outputs, own, share = self._kernel.outputs, self._own, self._own - PAIR_ROW
        yield from self._shared.declarations
        yield "const Index i0 = blockIdx.x / n1, i1 = blockIdx.x % n1;"
        yield "const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;"
        yield from self._definitions(number for number, loops in enumerate(self._depends) if not loops)
        yield from (f"{self._type(outputs[n])} grand{n} = {self._identity(outputs[n])};" for n in self._grand)

        # A share that is past the end still goes round once, to fill its totals.
        yield f"const Index start = i{share} * THREADS;"
        yield f"for (Index base = start; base == start || base < n{own}; base += n{share} * THREADS) {{"
        yield f"const bool owns = base + threadIdx.x < n{own};"
        yield f"const Index i{own} = owns ? base + threadIdx.x : n{own} - 1;"
        yield from self._definitions(number for number, loops in enumerate(self._depends) if loops == {own})
        yield from (f"{self._type(outputs[n])} total{n} = {self._identity(outputs[n])};" for n in self._staying)
        yield from self._walk()
        for number in self._staying:
            if number in self._grand:
                yield f"grand{number} = {self._combiner(outputs[number])}()(grand{number}, total{number});"
            else:
                yield f"if (owns) {self._store(outputs[number], f'total{number}')}"
        yield "}"

        yield "__syncthreads();"
        for number in self._grand:
            yield f"grand{number} = merged_in_block<1>(grand{number}, {self._combiner(outputs[number])}());"
            yield f"if (threadIdx.x == 0) {self._store(outputs[number], f'grand{number}')}"

    def _walk(self) -> Iterator[str]:
        """The terms of a tile are combined by themselves first, so that no float32 sum grows too long."""
        outputs, walked, share = self._kernel.outputs, self._walked, self._walked - PAIR_ROW
        yield f"for (Index first = i{share} * {_TILE}; first < n{walked}; first += n{share} * {_TILE}) {{"
        yield f"const int count = int(lesser(n{walked} - first, Index({_TILE})));"
        yield f"const Index i{walked} = first + lesser(lane, count - 1);"
        for turn, (element, number) in enumerate(self._tiles.items()):
            yield f"if (warp == {turn % _WARPS}) tile{number}[lane] = {self._in_memory(element)};"
        yield "__syncthreads();"
        yield from (f"{self._type(outputs[n])} run{n} = {self._identity(outputs[n])};" for n in self._staying)
        yield "#pragma unroll 1"
        yield f"for (int group = 0; group < count; group += {self._group}) {{"
        yield from self._one_group()
        yield "}"
        yield from (f"total{n} = {self._combiner(outputs[n])}()(total{n}, run{n});" for n in self._staying)
        yield "__syncthreads();"
        for turn, number in enumerate(self._travelling):
            output, target = outputs[number], self._in_memory(outputs[number].element)
            earlier = f"base == start ? {self._identity(output)} : {self._type(output)}({target})"
            merged = f"merged_warps({earlier}, sums{number} + lane, {self._combiner(output)}())"
            yield f"if (warp == {turn % _WARPS} && lane < count) {target} = {merged};"
        yield "}"

    def _one_group(self) -> Iterator[str]:
        outputs, ready, neighbours = self._kernel.outputs, self._ready_outputs(), _WARP // self._group
        yield from (f"{self._type(outputs[n])} run{n} = {self._identity(outputs[n])};" for n in self._travelling)
        yield "#pragma unroll 1"
        yield f"for (int step = 0; step < {self._group}; ++step) {{"
        yield f"const int place = group + (step ^ lane / {neighbours});"
        yield "const bool active = owns && place < count;"
        yield f"const Index i{self._walked} = first + lesser(place, count - 1);"
        for number, loops in enumerate(self._depends):
            if self._walked in loops:
                yield from self._definitions([number])
            for each in ready.get(number, ()):
                output = outputs[each]
                if output.is_total:
                    yield f"if (active) run{each} = {self._combined(str(output.combine), f'run{each}', output.value)};"
                else:
                    yield f"if (active) {self._store(output, self._name(output.value))}"
        # Each total goes to the thread that takes its index next, and after the last step to the one that began it.
        for number in self._travelling:
            yield f"run{number} = exchange(run{number}, (step ^ (step + 1)) % {self._group} * {neighbours});"
        yield "}"
        for number in self._travelling:
            yield f"run{number} = across<{neighbours}>(run{number}, {self._combiner(outputs[number])}());"
            place = f"warp * {_TILE} + group + lane / {neighbours}"
            yield f"if (lane % {neighbours} == 0) sums{number}[{place}] = run{number};"

    def _loaded(self, element: Element) -> str:
        return f"tile{self._tiles[element]}[place]" if element in self._tiles else self._in_memory(element)


def _own_loop(kernel: Kernel) -> int:
    """The one along which the matrices lie in memory, so that a warp's accesses coalesce. Otherwise the rows."""
    matrices = [strides for _, strides in kernel.operands if 0 not in (strides[PAIR_ROW], strides[PAIR_COLUMN])]
    return max(PAIR_ROW, PAIR_COLUMN, key=lambda loop: sum(strides[loop] == 1 for strides in matrices))
