"""The same calls on this machine, op by op in NumPy, to check results by and to race."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradwire._calls.request import Request, Results, build_request
from gradwire_graph.graph import Function, Graph
from gradwire_graph.guards import Guards
from gradwire_graph.ops.gradients import GRADIENTS
from gradwire_graph.plans import Plan
from gradwire_graph.programs import expanded_program
from gradwire_graph.reference import Evaluator
from gradwire_graph.transforms import Expansion
from gradwire_graph.wire.graphs import GraphReader, StepAllowance, read_graph
from gradwire_graph.wire.losses import TracedPlan
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array
from gradwire_proto.spec import Spec


class _Reference(NamedTuple):
    request: Request  # keeping it keeps its id its own
    results: list[Array]
    noises: list[float]  # how far rounding alone may move each result


class Local:
    def __init__(self) -> None:
        self._references: dict[int, _Reference] = {}

    def is_right(self, request: Request, results: Results) -> bool:
        """Whether they are the reference evaluator's, within rounding. For a single call it works in doubles."""
        if id(request) not in self._references:
            right = computation(_widened(request))()
            self._references[id(request)] = _Reference(request, right, _noises(request, right))
        _, right, noises = self._references[id(request)]
        triples = zip(results if isinstance(results, tuple) else [results], right, noises, strict=True)
        return all(_agree(*triple, request.plan) for triple in triples)


def computation(request: Request) -> Callable[[], list[Array]]:
    """Its results are written out in full, as a server's are, though NumPy could leave some as views."""
    plan, arrays = request.plan, [request.arrays[name] for name in request.plan.read]
    evaluator = Evaluator(function_of(plan, Expansion(guards=_guards_for(plan, arrays))))
    return lambda: [np.asarray(result, order="C") for result in evaluator(arrays)]


def _guards_for(plan: Plan, arrays: list[Array]) -> Guards:
    """Those that a server would end up with."""
    if not isinstance(plan, TracedPlan):
        return Guards.OFF
    flag = Evaluator(function_of(plan, Expansion(flag=True)))(arrays)[len(plan.results) :]
    return Guards.ON if any(flag) else Guards.OFF


def function_of(plan: Plan, how: Expansion) -> Function:
    if isinstance(plan, TracedPlan):
        with GraphReader(list(plan.specs.values()), []) as reader:
            function = read_graph(plan.graph, reader, StepAllowance(len(plan.graph)))
        return expanded_program(function, plan.wrt, how)
    graph = Graph()
    read = {name: graph.input(plan.specs[name]) for name in plan.read}
    inputs = [read.get(name) or graph.full(spec.shape, 0, spec.dtype) for name, spec in plan.specs.items()]
    return graph.finish(GRADIENTS[plan.op](**plan.params, given=tuple(plan.specs)).results(*inputs))


def _widened(request: Request) -> Request:
    """16-bit factors stay as they are, since QR reads from their dtype how far to trust them."""
    plan = request.plan
    if isinstance(plan, TracedPlan) or plan.results[0].dtype not in dtypes.COMPUTE:
        return request
    wide = {name: dtypes.compute_dtype(spec.dtype, dtypes.FLOAT64) for name, spec in plan.specs.items()}
    tensors: dict[str, Array | Spec] = {name: Spec(spec.shape, wide[name]) for name, spec in plan.specs.items()}
    tensors |= {name: array.astype(wide[name]) for name, array in request.arrays.items()}
    return build_request(plan.op, tensors, **plan.params)


def _noises(request: Request, right: list[Array]) -> list[float]:
    """Near an optimum a gradient is all rounding. Moving the parameters by a few last digits shows how much that is."""
    if not isinstance(plan := request.plan, TracedPlan):
        return [0.0] * len(right)
    arrays, random = dict(request.arrays), np.random.default_rng(0)
    for name in [plan.read[number] for number in plan.wrt]:
        x = arrays[name]
        arrays[name] = np.asarray(x * (1 + 64 * dtypes.epsilon(x.dtype) * random.choice([-1, 1], x.shape)), x.dtype)
    moved = computation(dataclasses.replace(request, arrays=arrays))()
    return [_largest(a.astype(complex) - b.astype(complex)) for a, b in zip(moved, right, strict=True)]


def _largest(x: Array) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def _agree(result: Array, right: Array, noise: float, plan: Plan) -> bool:
    if result.dtype in dtypes.EXACT:
        return np.array_equal(result, right)
    relative = max(4 * dtypes.epsilon(result.dtype), 1000 * dtypes.epsilon(plan.compute))
    if isinstance(plan, TracedPlan):  # its conditioning is not known, and both sides round
        relative = max(4 * dtypes.epsilon(result.dtype), dtypes.epsilon(result.dtype) ** 0.4)
    floor = 2.0**-24 if result.dtype == dtypes.FLOAT16 else 0  # a mean of millions underflows there
    result, right = (each.astype(dtypes.compute_dtype(each.dtype, dtypes.FLOAT64)) for each in (result, right))
    allowed = relative * _largest(right) + noise + floor
    return np.allclose(result, right, rtol=0, atol=allowed, equal_nan=True)
