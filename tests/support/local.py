"""A client that needs no server: it reads its own graphs back, and evaluates them op by op."""

import gradwire
from gradwire._calls.notices import Notices
from gradwire_graph import reference
from gradwire_graph.guards import Guards
from gradwire_graph.loss import in_program
from gradwire_graph.programs import expanded_program, second_runs
from gradwire_graph.transforms import Expansion
from gradwire_graph.wire.graphs import GraphReader, StepAllowance, read_graph
from gradwire_proto.v1 import service_pb2


class LocalClient(gradwire.Client):
    """Nothing is compiled, so a test of tracing takes milliseconds. It keeps the graph of each call."""

    def __init__(self):
        super().__init__()
        self.graphs = []

    def _call(self, request):
        """It runs a program again with guards, as a server does."""
        plan, count = request.plan, len(request.plan.results)
        with GraphReader(list(plan.specs.values()), names := []) as reader:
            self.graphs.append(function := read_graph(plan.graph, reader, StepAllowance(10**6)))

        def run(guards):
            how = Expansion(guards=guards, flag=guards != Guards.STRICT)
            whole = expanded_program(function, plan.wrt, how)
            return reference.evaluate(whole, [request.arrays[name] for name in plan.specs])

        outputs = run(Guards.OFF)
        for guards in second_runs(function, plan.wrt):
            if any(outputs[count:]):
                outputs = run(guards)
        if any(outputs[count:]):
            try:
                run(Guards.STRICT)
            except gradwire.NotDifferentiableError as error:
                notice = service_pb2.Notice(message=str(in_program(error, plan.op, names)), step=error._step)
                Notices().warn(notice, request.places)
        return request.finish(outputs[:count])

    def _step_limit(self, steps):
        return None


class _Unsent(gradwire.Client):
    def _call(self, request):
        return request


def request_of(op, arguments):
    """What a `*_grad` method makes of its arguments."""
    return getattr(_Unsent(), op)(**arguments)
