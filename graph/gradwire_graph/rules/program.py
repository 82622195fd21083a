"""The shape rule of `value_and_grad`: a whole program, checked step by step."""

import functools
from typing import NamedTuple

from gradwire_graph.checks import check_dtype, check_tensor
from gradwire_graph.rules.base import WORK_PER_BYTE, Plan, work_of_flops
from gradwire_graph.rules.steps import Options, check_step
from gradwire_proto import dtypes
from gradwire_proto.errors import GradwireError, InvalidArgumentError
from gradwire_proto.spec import Spec

OP = "value_and_grad"

# What handling a step costs, beyond its arithmetic.
_WORK_PER_STEP = 1 << 20
# The backward pass costs about twice the forward.
_PASSES = 3


class Step(NamedTuple):
    op: str
    arguments: tuple[int, ...]
    options: Options

    @property
    def name(self) -> str:
        """What a person would call it."""
        return next((str(value) for name, value in self.options if name in ("function", "kind")), self.op)


class Program(NamedTuple):
    inputs: tuple[Spec, ...]
    steps: tuple[Step, ...]
    loss: int
    wrt: tuple[int, ...]


def input_name(index: int) -> str:
    return f"input {index}"


def at_step(error: GradwireError, index: int, name: str) -> GradwireError:
    """The same error, told of a step. Steps count from 1."""
    located = type(error)(f"{OP}: step {index + 1} ({name}): {error}")
    located._step = index + 1
    return located


# A program's plan is large, so few are kept.
@functools.lru_cache(maxsize=64)
def plan_program(program: Program) -> Plan:
    """Its params are the `program`, and the spec of each of its `values`."""
    specs = {input_name(index): spec for index, spec in enumerate(program.inputs)}
    values, work = list(program.inputs), 0
    try:
        for name, spec in specs.items():
            check_tensor(name, spec, required=True)
    except GradwireError as error:
        raise type(error)(f"{OP}: {error}") from None
    for index, step in enumerate(program.steps):
        try:
            arguments = tuple(_value(values, number) for number in step.arguments)
            verdict = check_step(step.op, arguments, step.options)
        except GradwireError as error:
            raise at_step(error, index, step.name) from None
        values += verdict.results
        moved = sum(spec.nbytes for spec in arguments + verdict.results)
        compute = dtypes.compute_dtype(verdict.results[0].dtype)
        work += _WORK_PER_STEP + _PASSES * (work_of_flops(verdict.flops, compute) + moved * WORK_PER_BYTE)
    try:
        results = _results(program, values)
    except GradwireError as error:
        raise type(error)(f"{OP}: {error}") from None

    input_bytes, result_bytes = (sum(spec.nbytes for spec in side) for side in (program.inputs, results))
    work += _WORK_PER_STEP + (input_bytes + result_bytes) * WORK_PER_BYTE
    params, rank = {"program": program, "values": tuple(values)}, max(len(spec.shape) for spec in values)
    compute = dtypes.compute_dtype(results[0].dtype)
    return Plan(OP, specs, params, tuple(specs), results, compute, input_bytes, result_bytes, work, rank)


def _value(values: list[Spec], number: int) -> Spec:
    if not 0 <= number < len(values):
        raise InvalidArgumentError(f"it refers to value {number}, but only {len(values)} come before it")
    return values[number]


def _results(program: Program, values: list[Spec]) -> tuple[Spec, ...]:
    if not 0 <= program.loss < len(values):
        raise InvalidArgumentError(f"the loss is value {program.loss}, but there are only {len(values)}")
    loss = values[program.loss]
    if loss.shape or loss.dtype not in dtypes.REAL:
        raise InvalidArgumentError(
            f"the loss has shape {loss.shape} and dtype {loss.dtype}; expected a real floating-point scalar"
        )
    if len(set(program.wrt)) < len(program.wrt):
        raise InvalidArgumentError("wrt lists an input twice")
    for index in program.wrt:
        if not 0 <= index < len(program.inputs):
            raise InvalidArgumentError(f"wrt lists input {index}, but there are only {len(program.inputs)}")
        check_dtype(input_name(index), program.inputs[index])
    return loss, *[program.inputs[index] for index in program.wrt]
