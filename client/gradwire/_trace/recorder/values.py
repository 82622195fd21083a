"""The values of traced arrays, for when Python needs them: worked out here from data, or else fetched from a server."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwire._trace.recorder.handlers import current_handlers
from gradwire._trace.recorder.invalid import Invalid, finished
from gradwire._trace.recorder.recording import Argument, Recording
from gradwire._trace.recorder.scopes import Scope
from gradwire._trace.recorder.sizes import fits
from gradwire._trace.user_code.places import SourcePlace, UnknownValueError, at_user_line, untraceable
from gradwire_graph import failures, reference
from gradwire_graph.control.custom import CustomVjp
from gradwire_graph.graph import Function, Graph, Input, Node
from gradwire_graph.loss import EVALUATE
from gradwire_graph.ops.elementwise import StopGradient
from gradwire_graph.ops.shape_ops import Move
from gradwire_graph.subgraph import HigherOrder
from gradwire_proto.dtypes import INEXACT, Array
from gradwire_proto.errors import GradwireError

# More arithmetic than this is left to the server, even on data alone.
_MAX_LOCAL_FLOPS = 1 << 28
# With each value come the latest others, so that a loop's next test starts from them and not from the beginning.
_MAX_EXTRAS, _MAX_EXTRA_BYTES = 64, 1 << 20
_ADVICE = "use gradwire.cond or np.where in place of a branch or a mask"


class Inputs(NamedTuple):
    """What the inputs of a trace's graphs stand for."""

    sources: Mapping[Node, Any]  # of the whole function's
    scopes: Sequence[Scope]

    def behind(self, node: Node) -> Sequence[Node]:
        """The nodes that this one's value comes from."""
        return node.inputs or [scope.outside[node] for scope in self.scopes if node in scope.outside]


class Values:
    def __init__(
        self, arguments: Mapping[int, Any] | None = None, fetch: Callable[[Recording], Sequence[Array]] | None = None
    ) -> None:
        """Without `arguments`, the trace is for more calls than one, so nothing may depend on theirs."""
        self.known: dict[Node, Array] = {}
        self.arguments, self._fetch = arguments, fetch
        self._without_gradient: set[Node] = set()
        self._from_arguments: set[Node] = set()  # of the known nodes

    def of(self, node: Node, inputs: Inputs, places: list[SourcePlace], invalid: Invalid) -> Array:
        if node not in self.known:
            needed = list(in_order(node, lambda each: () if each in self.known else inputs.behind(each)))
            self._compute(needed, inputs, places, invalid)
        return self.known[node]

    def carries_gradient(self, node: Node, inputs: Inputs) -> bool:
        def can_vary(each: Node) -> bool:
            return each.dtype in INEXACT and each not in self._without_gradient and each.op != StopGradient()

        behind = list(filter(can_vary, in_order(node, lambda each: inputs.behind(each) if can_vary(each) else ())))
        for each in behind:
            is_argument = self.arguments is not None and type(inputs.sources.get(each)) is Argument
            if is_argument or any(each in scope.variables for scope in inputs.scopes):
                return True
        self._without_gradient.update(behind)
        return False

    def _compute(self, needed: list[Node], inputs: Inputs, places: list[SourcePlace], invalid: Invalid) -> None:
        """Learns the value of the last node, which the others lead to."""
        graph, copies, sources = Graph(), dict[Node, Node](), []
        from_arguments = False
        for node in needed:
            graph.origin, behind = node.origin, inputs.behind(node)
            if node in self.known or (isinstance(node.op, Input) and not behind):
                from_arguments |= node in self._from_arguments or type(inputs.sources.get(node)) is Argument
                copies[node] = graph.input(node.spec)
                sources.append(self._source(node, inputs))
            elif isinstance(node.op, Input):
                copies[node] = copies[behind[0]]
            else:
                op = node.op
                if isinstance(op, CustomVjp) and op.forward:
                    op = op.settled(is_differentiated=self.carries_gradient(node, inputs))
                results = graph.add(op, tuple([copies[each] for each in behind]))
                copies[node] = results[node.graph.steps[node.number].index(node)]
        wanted = [needed[-1], *_extras([each for each in needed[:-1] if each.inputs and each not in self.known])]
        has_steps = bool(graph.steps)
        function = finished(graph, [copies[node] for node in wanted], invalid)
        # A test of a held result, such as for NaN, must not bring the whole result here.
        is_remote = from_arguments or any(getattr(source, "_is_only_on_server", False) for source in sources)
        if self._fetch and has_steps and (is_remote or _is_heavy(function)):
            values = _fetched(self._fetch, Recording(function, sources, places))
        else:
            values = _evaluated(function, sources, places)
        for node, value in zip(wanted, values, strict=True):
            self.known[node] = value.view()
            self.known[node].flags.writeable = False
        self._from_arguments.update(wanted if from_arguments else ())

    def _source(self, node: Node, inputs: Inputs) -> Any:
        if node in self.known:
            return self.known[node]
        if node not in inputs.sources:
            what = "Python needs a value that differs for each item of vmap, turn of scan or cotangent"
            raise untraceable(what, _ADVICE, UnknownValueError)
        if type(source := inputs.sources[node]) is not Argument:
            return source
        if self.arguments is None:
            what = (
                "Python needs a value that depends on an argument, but with retrace=False or wrap one trace serves all"
            )
            raise untraceable(what, _ADVICE, UnknownValueError)
        return self.arguments[source.number]


def in_order(last: Node, behind: Callable[[Node], Sequence[Node]]) -> Iterator[Node]:
    """The node and all that lead to it, each after those behind it. A graph may be too deep for recursion."""
    seen, stack = {last}, [(last, iter(behind(last)))]
    while stack:
        rest = stack[-1][1]
        if (following := next((each for each in rest if each not in seen), None)) is None:
            yield stack.pop()[0]
        else:
            seen.add(following)
            stack.append((following, iter(behind(following))))


def _extras(nodes: list[Node]) -> list[Node]:
    extras, room = list[Node](), _MAX_EXTRA_BYTES
    for node in reversed(nodes):
        if len(extras) < _MAX_EXTRAS and node.spec.nbytes <= room and not isinstance(node.op, Move):
            extras.append(node)
            room -= node.spec.nbytes
    return extras


def _is_heavy(function: Function) -> bool:
    nodes = [step[0] for step in function.steps]
    flops = sum(node.op.flops(*[each.spec for each in node.inputs]) for node in nodes)
    is_too_large = not fits(sum(node.spec.nbytes for node in nodes if not isinstance(node.op, Move)), itemsize=1)
    return flops > _MAX_LOCAL_FLOPS or is_too_large or any(isinstance(node.op, HigherOrder) for node in nodes)


def _fetched(fetch: Callable[[Recording], Sequence[Array]], recording: Recording) -> Sequence[Array]:
    try:
        return fetch(recording)
    except GradwireError as error:
        if error._step and (handlers := current_handlers()):
            handlers.interrupt(error, recording.encode(EVALUATE).places)
        raise


def _evaluated(function: Function, sources: Sequence[Any], places: Sequence[SourcePlace]) -> list[Array]:
    arrays = [
        np.frombuffer(source, node.dtype).reshape(()) if type(source) is bytes else np.asarray(source)
        for node, source in zip(function.inputs, sources, strict=True)
    ]
    try:
        return reference.evaluate(failures.prepared(function), arrays)
    except GradwireError as error:
        if handlers := current_handlers():
            handlers.interrupt(error, places)
        raise at_user_line(type(error), str(error)) from None
