"""A client that needs no server: it reads its own graphs back, and evaluates them op by op."""

import gradwire
from gradwire._programs.non_finite import FollowUp, Suspect
from gradwire_graph import derived, reference
from gradwire_graph.transforms import Expansion, expanded
from gradwire_graph.wire.graphs import GraphReader, StepAllowance, read_graph


class LocalClient(gradwire.Client):
    """Nothing is compiled, so a test of tracing takes milliseconds. It keeps the graph of each call."""

    def __init__(self):
        super().__init__()
        self.graphs = []

    def _call(self, request):
        result = self._evaluated(request)
        return FollowUp().result(request, result, self._evaluated) if type(result) is Suspect else result

    def _evaluated(self, request):
        plan = request.plan
        with GraphReader(list(plan.specs.values()), []) as reader:
            self.graphs.append(function := read_graph(plan.graph, reader, StepAllowance(10**6)))
        function = expanded(derived.with_gradients(function, plan.wrt), Expansion(guards=plan.guards))
        return request.finish(reference.evaluate(function, [request.arrays[name] for name in plan.specs]))

    def _step_limit(self, steps):
        return None
