"""Records the steps that can fail at their values, so that an error finds its way to the handlers around its step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradwire._trace.recorder.handlers import current_handlers, has_handler
from gradwire._trace.recorder.invalid import Invalid
from gradwire._trace.recorder.prefixes import Prefix
from gradwire._trace.recorder.scopes import Scope
from gradwire._trace.recorder.values import Inputs, in_order
from gradwire._trace.user_code.errstate import raised_kinds, traps, warned_kinds
from gradwire._trace.user_code.places import SourcePlace
from gradwire_graph.failures import Errstate
from gradwire_graph.failures.kept import FALLIBLE
from gradwire_graph.graph import Graph, Node, Op, Step, apply
from gradwire_graph.ops.factorisations import FLOATING_POINT_FAULTS

# NumPy raises a LinAlgError for these at a matrix that holds NaN, and for eig at inf too.
_REFUSE_NAN = "svd", "eig"
CHECKED_OPS = FALLIBLE.union(_REFUSE_NAN)


class Checks:
    """Those of one trace."""

    def __init__(
        self,
        invalid: Invalid,
        arguments: Mapping[int, Any] | None,
        inputs: Callable[[], Inputs],
        places: list[SourcePlace],
    ) -> None:
        """Without `arguments` the trace is for many calls, so it cannot follow the path that one call's values take."""
        self.handlers = current_handlers() if arguments is not None else None
        self._invalid, self._arguments, self._inputs, self._places = invalid, arguments or {}, inputs, places

    def add(self, graph: Graph, op: Op, inputs: tuple[Node, ...]) -> Step:
        """Raises the step's error, if an earlier trace has shown that it fails."""
        if op.name in _REFUSE_NAN and inputs[0].spec.size and self.may_offer():
            refused = ~apply("isfinite", inputs[0]) if op.name == "eig" else apply("isnan", inputs[0])
            self.offer(np.linalg.LinAlgError(f"{op.name}: the matrix is not finite"), refused)
        if op.name in FALLIBLE and self._is_handled():
            return self._add_handled(graph, op, inputs)
        return graph.add(op, inputs)

    def trap(self, name: str, inputs: Sequence[Node], out: Node, *, elementwise: bool) -> None:
        """Adds a check for each error that NumPy's function of this name would raise under its errstate."""
        raised = raised_kinds() if self._invalid == "raise" else ()
        warned = warned_kinds() if self.may_offer() else ()
        for kind, mask in traps(name, inputs, out, elementwise) if raised or warned else ():
            if kind in raised:
                self.add(mask.graph, Errstate(kind), (mask,))
            elif kind in warned:
                self.offer(RuntimeWarning(f"{FLOATING_POINT_FAULTS[kind]} encountered in {name}"), mask)

    def may_offer(self) -> bool:
        return self._invalid == "raise" and bool(self.handlers and self.handlers.wants_offers) and self._is_handled()

    def offer(self, error: Exception, mask: Node) -> None:
        """A handler gets this error if any of the mask is true. Ask `may_offer` first."""
        self._add_handled(mask.graph, Errstate("invalid"), (mask,), error)

    def _is_handled(self) -> bool:
        return bool(self.handlers) and has_handler() and not any(each.is_backward for each in self._inputs().scopes)

    def _add_handled(self, graph: Graph, op: Op, inputs: tuple[Node, ...], offered: Exception | None = None) -> Step:
        """The step gets an origin of its own, since a loop in Python may come to one line many times."""
        assert self.handlers
        origin, place = graph.origin, SourcePlace(*self._places[graph.origin])
        sources, scopes = self._inputs()
        prefix = Prefix(scopes, inputs, sources, self._arguments)
        self.handlers.check(op, place, prefix, offered, lambda: self._loop_that_splits(inputs))
        graph.origin = len(self._places)
        self._places.append(place)
        try:
            return graph.add(op, inputs)
        finally:
            graph.origin = origin

    def _loop_that_splits(self, checked: tuple[Node, ...]) -> Scope | None:
        """The outermost vmap or scan for which a check of these values may fail at some items and not at others."""
        inputs = self._inputs()
        if not (loops := [scope for scope in inputs.scopes[1:] if scope.own_inputs()]):
            return None
        if loops != inputs.scopes[-len(loops) :]:  # it may be in a branch that only some items take
            return loops[0]
        behind = {each for node in checked for each in in_order(node, inputs.behind)}
        return next((scope for scope in loops if not behind.isdisjoint(scope.own_inputs())), None)
