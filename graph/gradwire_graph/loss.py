"""What `value_and_grad` asks of a function, what it costs, and how its errors are worded."""

from collections.abc import Sequence
from typing import Any, TypeVar

from gradwire_graph.checks import check_dtype
from gradwire_graph.graph import Function
from gradwire_graph.ops.shape_ops import Move
from gradwire_graph.plans import WORK_PER_BYTE, Plan, work_of_flops
from gradwire_proto import dtypes
from gradwire_proto.errors import GradwireError, InvalidArgumentError
from gradwire_proto.spec import Spec

OP = "value_and_grad"

# What starting a step costs, beyond its arithmetic.
_WORK_PER_STEP = 1 << 10
# The backward pass costs about twice the forward.
_PASSES = 3

_Plan = TypeVar("_Plan", bound=Plan)


def input_name(index: int) -> str:
    return f"input {index}"


def at_step(error: GradwireError, number: int, name: str) -> GradwireError:
    """The same error, with the step that it came from. Steps count from 1."""
    located = type(error)(f"{OP}: step {number} ({name}): {error}")
    located._step = number
    return located


def in_loss(error: GradwireError, step_names: Sequence[str] = ()) -> GradwireError:
    """The same error, starting with the name of the call and of any step that it is marked with."""
    if str(error).startswith(OP):
        return error
    if 0 < error._step <= len(step_names):
        return at_step(error, error._step, step_names[error._step - 1])
    return type(error)(f"{OP}: {error}")


def check_loss(function: Function, wrt: Sequence[int]) -> None:
    if len(function.outputs) != 1:
        raise InvalidArgumentError(f"the graph has {len(function.outputs)} outputs; expected one, the loss")
    (loss,) = function.outputs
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


def estimated_work(function: Function) -> int:
    """A rough cost of the forward and backward passes, in float32 operations, if no steps were fused."""
    arithmetic = moved = 0
    for step in function.steps:
        node = step[0]
        specs = [each.spec for each in node.inputs]
        if flops := node.op.flops(*specs):
            arithmetic += work_of_flops(flops, dtypes.compute_dtype(specs[0].dtype))
        moved += node.spec.nbytes
        if not isinstance(node.op, Move):  # a slice does not read all of its input
            for spec in specs:
                moved += spec.nbytes
    return _PASSES * (arithmetic + moved * WORK_PER_BYTE) + len(function.steps) * _WORK_PER_STEP


def plan_loss(
    kind: type[_Plan], inputs: Sequence[Spec], results: Sequence[Spec], work: int, rank: int, **fields: Any
) -> _Plan:
    """Client and server each have a kind of plan, with more `fields`. `work` leaves out the inputs and results."""
    specs = {input_name(index): spec for index, spec in enumerate(inputs)}
    input_bytes, result_bytes = (sum([spec.nbytes for spec in side]) for side in (inputs, results))
    work += (input_bytes + result_bytes) * WORK_PER_BYTE
    compute = dtypes.compute_dtype(results[0].dtype)
    return kind(OP, specs, {}, tuple(specs), tuple(results), compute, input_bytes, result_bytes, work, rank, **fields)
