"""The calls that run a whole program: what they ask of a function, what they cost, and how their errors are worded."""

from collections.abc import Sequence
from typing import Any, TypeVar

from gradwire_graph.checks import check_dtype
from gradwire_graph.cost import Cost, cost_of
from gradwire_graph.graph import Function
from gradwire_graph.plans import WORK_PER_BYTE, Plan
from gradwire_proto import dtypes
from gradwire_proto.errors import GradwireError, InvalidArgumentError
from gradwire_proto.spec import Spec

OP, EVALUATE = "value_and_grad", "evaluate"

# What starting a step costs, beyond its arithmetic.
_WORK_PER_STEP = 1 << 10
# The backward pass costs about twice the forward.
PASSES = 3

_Plan = TypeVar("_Plan", bound=Plan)


def input_name(index: int) -> str:
    return f"input {index}"


def in_program(error: GradwireError, op: str, step_names: Sequence[str] = ()) -> GradwireError:
    """The same error, starting with the name of the call and of any step that it is marked with. Steps count from 1."""
    if str(error).startswith(f"{op}: "):
        return error
    if not 0 < (number := error._step) <= len(step_names):
        return type(error)(f"{op}: {error}")._with_fault(error._fault)
    return error._reworded(f"{op}: step {number} ({step_names[number - 1]}): {error}")


def check_loss(function: Function, wrt: Sequence[int]) -> None:
    if not function.outputs:
        raise InvalidArgumentError("the graph has no outputs; expected the loss, and then any others")
    loss = function.outputs[0]
    if loss.shape or loss.dtype not in dtypes.REAL:
        raise InvalidArgumentError(
            f"the loss has shape {loss.shape} and dtype {loss.dtype}; expected a real floating-point scalar"
        )
    if len(set(wrt)) < len(wrt):
        raise InvalidArgumentError("wrt lists an input twice")
    for index in wrt:
        if not 0 <= index < len(function.inputs):
            raise InvalidArgumentError(f"wrt lists input {index}, but there are only {len(function.inputs)}")
        check_dtype(input_name(index), function.inputs[index].spec)


def estimated_cost(function: Function, wrt: Sequence[int]) -> Cost:
    """With the backward pass, if there is one, and as if no steps were fused."""
    cost, passes = cost_of(function), PASSES if wrt else 1
    return Cost(passes * cost.work + cost.steps_run * _WORK_PER_STEP, passes * cost.steps, cost.steps_run)


def plan_program(
    kind: type[_Plan], op: str, inputs: Sequence[Spec], results: Sequence[Spec], work: int, rank: int, **fields: Any
) -> _Plan:
    """Client and server each have a kind of plan, with more `fields`. `work` has the reading of the inputs."""
    specs = {input_name(index): spec for index, spec in enumerate(inputs)}
    input_bytes, result_bytes = (sum([spec.nbytes for spec in side]) for side in (inputs, results))
    work += result_bytes * WORK_PER_BYTE
    compute = dtypes.compute_dtype(results[0].dtype)
    return kind(op, specs, {}, tuple(specs), tuple(results), compute, input_bytes, result_bytes, work, rank, **fields)
