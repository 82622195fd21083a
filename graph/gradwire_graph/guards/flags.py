"""Finds out, as a program runs, whether any derivative in it is not finite.

Each derivative passes through a `Flagged` step, which changes nothing, and which goes along with it through any further
transforms. At the end, `with_flag` replaces all such steps with one more output. That comes from sums of 0·x, which
are NaN just where some x is not finite, and which fuse into the kernels that compute the x.
"""

import functools
import operator
from collections.abc import Callable, Sequence

from gradwire_graph.autodiff import varies
from gradwire_graph.checks import Shape
from gradwire_graph.control.cond import Cond
from gradwire_graph.control.custom import CustomVjp
from gradwire_graph.control.scan import Loop, Scan
from gradwire_graph.graph import Function, Gradients, Graph, Node, Op, Stackwise, Step, apply, as_step, where
from gradwire_graph.guards.witnesses import Witnesses, witnesses_in
from gradwire_graph.subgraph import HigherOrder, Subgraph, every_op, subgraph_of
from gradwire_proto.dtypes import BOOL, FLOAT32, compute_dtype
from gradwire_proto.spec import Spec

# A loop carries a probe of up to so many elements whole. Summing it on every turn would take more launches.
_MAX_CARRIED = 4096


class Flagged(Stackwise):
    """(x, a derivative, a mask over its first axes): x. The flag is set if the derivative is not finite in the mask."""

    name, arity, public = "flagged", 3, False

    def infer(self, x: Spec, derivative: Spec, counts: Spec) -> Spec:
        return x

    def body(self, x: Node, derivative: Node, counts: Node) -> Node:
        return x

    def vjp(self, g: Node, out: Node, *inputs: Node) -> Gradients:
        return g, None, None

    def jvp(self, tangents: Gradients, *inputs: Node) -> tuple[Step, Gradients]:
        return self.results(*inputs), tangents[:1]


class _FlaggedCotangent(Flagged):
    """On its way into a custom backward function. It counts only if the results of the whole derivative do."""


class Watched(Stackwise):
    """x, whose cotangent is flagged."""

    name, public = "watched", False

    def infer(self, x: Spec) -> Spec:
        return x

    def body(self, x: Node) -> Node:
        return x

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [_FlaggedCotangent()(g, g, g.graph.constant(True, BOOL))]

    def jvp(self, tangents: Gradients, x: Node) -> tuple[Step, Gradients]:
        return self.results(x), tangents


def watching_custom_rules(function: Function) -> Function:
    """A custom backward function may hide a NaN that it is given, so its cotangents are looked at first."""

    def add(op: Op, inputs: tuple[Node, ...]) -> Step:
        if isinstance(op, CustomVjp):
            return tuple([Watched()(x) if varies(x) else x for x in graph.add(op, inputs)])
        return graph.add(op.with_functions(watching_custom_rules) if isinstance(op, HigherOrder) else op, inputs)

    if not _has(function, CustomVjp):
        return function
    with Graph() as graph:
        return graph.finish_as_copy(function, add)


def with_cotangent_probe(
    differentiate: Callable[..., Sequence[Node]], function: Function, inputs: Sequence[Node]
) -> tuple[Sequence[Node], Node | None]:
    """What `differentiate` makes of the function's inputs, and a number that is NaN if a watched cotangent is."""
    if not _has(function, Watched):
        return differentiate(*inputs), None
    collector = _Collector(inputs[0].graph, _FlaggedCotangent, exact=True)
    results = collector.replay(subgraph_of(differentiate, inputs).function, inputs)
    return results, collector.total() if collector.probes else None


def flagged(derivative: Node, counts: Node, cotangent_probe: Node | None = None) -> Node:
    """`counts` says where it matters, along the derivative's first axes."""
    if not varies(derivative):
        return derivative
    result = Flagged()(derivative, derivative, counts)
    return Flagged()(result, cotangent_probe, any_of([counts])) if cotangent_probe else result


def any_of(masks: Sequence[Node]) -> Node:
    """Whether any element is true. No mask may be empty."""
    return functools.reduce(operator.or_, [x.reduce("max", *range(len(x.shape))) if x.shape else x for x in masks])


def with_flag(function: Function, *, exact: bool) -> Function:
    """With one more output, a bool, if anything in the function is flagged. It can then no longer be differentiated.

    A flag that need not be `exact` is cheaper. It misses nothing, but other numbers that are not finite may set it too.
    """
    if not _has(function, Flagged):
        return function
    with Graph() as graph:
        collector = _Collector(graph, Flagged, exact=exact)
        outputs = collector.replay(function, [graph.input(node.spec) for node in function.inputs])
        graph.origin = outputs[0].origin
        return graph.finish([*outputs, apply("isnan", collector.total())] if collector.probes else outputs)


class _Collector:
    """Copies steps into a graph, and turns the flagged ones into probes: arrays of zeros, with NaN for a flag.

    A probe keeps the axes of any vmap in front, since a branch may have been chosen for only some of the items.
    """

    def __init__(self, graph: Graph, kind: type[Flagged], *, exact: bool, loop: Scan | None = None) -> None:
        """`loop` is the op whose body it copies, if any."""
        self.probes: list[Node] = []
        self.carries: set[int] = set()  # those to look at after the loop
        self._graph, self._kind, self._exact, self._loop = graph, kind, exact, loop
        self._witnesses = Witnesses({}, {})
        self._awaited: set[Node] = set()  # the witnesses to look at, once they have been copied

    def replay(self, function: Function, inputs: Sequence[Node]) -> list[Node]:
        if not self._exact:
            self._witnesses = witnesses_in(function, self._loop.carries if self._loop else 0)
        origin, copies = self._graph.origin, dict(zip(function.inputs, inputs, strict=True))
        for step in function.steps:
            self._graph.origin = step[0].origin
            copies.update(zip(step, self._copy(step, tuple([copies[x] for x in step[0].inputs])), strict=True))
            self.probes += [self._probe(copies[node]) for node in step if node in self._awaited]
        self._graph.origin = origin
        return [copies[node] for node in function.outputs]

    def total(self, batch: Shape = ()) -> Node:
        """One float32 for each item of the batch."""
        sums = [_summed(x, len(batch) if x.shape[: len(batch)] == batch else 0).astype(FLOAT32) for x in self.probes]
        return (sum(sums[1:], sums[0]) if sums else self._graph.constant(0, FLOAT32)).broadcast_to(batch)

    def _copy(self, step: Step, inputs: tuple[Node, ...]) -> Sequence[Node]:
        op = step[0].op
        if isinstance(op, self._kind):
            x, derivative, counts = inputs
            if not (x is derivative and self._leave_to_a_witness(step[0])) and derivative.spec.size:
                self.probes.append(self._probe(derivative, counts))
            return [x]
        inside = [each.function for each in op.subgraphs().values()] if isinstance(op, HigherOrder) else []
        if not any(_has(function, self._kind) for function in inside):
            return self._graph.add(op, inputs)
        if isinstance(op, Scan):
            return self._scan(step, op, inputs)
        if isinstance(op, Cond):
            return self._cond(op, *inputs)
        opened = _Collector(self._graph, self._kind, exact=self._exact)
        results = opened.replay(subgraph_of(lambda *nodes: as_step(op.body(*nodes)), inputs).function, inputs)
        self.probes += opened.probes
        return results

    def _leave_to_a_witness(self, node: Node) -> bool:
        """Returns whether it has one."""
        smaller, carries = self._witnesses
        if node in carries:
            self.carries.add(carries[node])
        elif node in smaller:
            self._awaited.add(smaller[node])
        return node in carries or node in smaller

    def _probe(self, x: Node, counts: Node | None = None) -> Node:
        x, counts = x.astype(compute_dtype(x.dtype)), counts or self._graph.constant(True, BOOL)
        if self._loop and not counts.shape and x.spec.size <= _MAX_CARRIED:
            return where(counts, _zeros_or_nan(x), 0)
        if self._exact:
            return where(counts, _summed(_zeros_or_nan(x), len(counts.shape)), 0)
        return where(counts, _zeros_or_nan(_summed(x, len(counts.shape))), 0)  # the sum may overflow

    def _scan(self, step: Step, op: Scan, inputs: Step) -> Step:
        loop = Loop(self._graph, op.length, op.reverse)
        body = _Collector(loop.graph, self._kind, exact=self._exact, loop=op)
        outputs = body.replay(op.function.function, [op.enter(loop, *each) for each in enumerate(inputs)])
        self._awaited.update([step[index] for index in body.carries if not self._leave_to_a_witness(step[index])])
        by_spec: dict[Spec, list[Node]] = {}
        for probe in body.probes:
            by_spec.setdefault(probe.spec, []).append(probe)
        totals = [sum(each, loop.carry(self._graph.full(spec.shape, 0, spec.dtype))) for spec, each in by_spec.items()]
        results = loop.finish([*outputs[: op.carries], *totals], outputs[op.carries :])
        end = op.carries + len(totals)
        self.probes += results[op.carries : end]
        return results[: op.carries] + results[end:]

    def _cond(self, op: Cond, condition: Node, *inputs: Node) -> Step:
        def with_total(function: Function) -> Subgraph:
            # A witness may lack the axes of the items.
            branch = _Collector(graph := self._graph.child(), self._kind, exact=self._exact or bool(condition.shape))
            outputs = branch.replay(function, [graph.input(node.spec) for node in inputs])
            return Subgraph(graph.finish([*outputs, branch.total(condition.shape)]))

        *results, total = Cond(with_total(op.if_true.function), with_total(op.if_false.function)).results(
            condition, *inputs
        )
        self.probes.append(total)
        return tuple(results)


def _zeros_or_nan(x: Node) -> Node:
    return x.real * 0 + x.imag * 0 if x.is_complex else x * 0


def _summed(x: Node, kept_axes: int) -> Node:
    return x.reduce("sum", *range(kept_axes, len(x.shape))) if len(x.shape) > kept_axes else x


def _has(function: Function, kind: type[Op]) -> bool:
    return any(issubclass(each, kind) for each in set(map(type, every_op(function))))
