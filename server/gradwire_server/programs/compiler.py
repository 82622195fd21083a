"""From a program to its schedule: each step forward, and then backward those that a wanted gradient depends on."""

from collections.abc import Callable

from gradwire_graph.rules.base import Plan, once_per_plan
from gradwire_graph.rules.program import Program, at_step
from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType
from gradwire_proto.errors import GradwireError
from gradwire_proto.spec import Spec
from gradwire_server.programs import elementwise, matrices, moves, reductions
from gradwire_server.programs.graph import Graph, Lowered, Node, Pullback, storage_dtype
from gradwire_server.programs.schedule import Schedule

# Each takes the graph, the step's arguments and its options.
LOWERINGS: dict[str, Callable[..., Lowered]] = {
    "elementwise": elementwise.lower,
    "cast": moves.cast,
    "broadcast": moves.broadcast,
    "reshape": moves.reshape,
    "transpose": moves.transpose,
    "slice": moves.take_slice,
    "concatenate": moves.concatenate,
    "band": moves.band,
    "matmul": matrices.matmul,
    "reduce": reductions.reduce,
    "inverse": matrices.inverse,
    "qr": matrices.qr,
    "lu_unpack": matrices.lu_unpack,
    "fill_diagonal": reductions.fill_diagonal,
    "solve": matrices.solve,
    "solve_triangular": matrices.solve_triangular,
    "cholesky": matrices.cholesky,
    "det": matrices.det,
    "slogdet": matrices.slogdet,
}
_EXACT_STEPS = ("broadcast", "reshape", "transpose", "slice", "concatenate")


@once_per_plan
def compile_program(plan: Plan) -> Schedule:
    program: Program = plan.params["program"]
    graph = Graph()
    values = [Node(graph, Spec(spec.shape, storage_dtype(spec.dtype))) for spec in program.inputs]
    # The values that depend on a wanted input, and the steps that make them.
    active = {index for index in program.wrt if values[index].spec.size}
    tape: list[tuple[int, range, Pullback]] = []
    try:
        for graph.step, step in enumerate(program.steps):
            results, pullback = LOWERINGS[step.op](graph, *[values[n] for n in step.arguments], **dict(step.options))
            numbers = range(len(values), len(values) + len(results))
            for number, result in zip(numbers, results, strict=True):
                values.append(
                    result if step.op in _EXACT_STEPS else _rounded(result, plan.params["values"][number].dtype)
                )
            if not active.isdisjoint(step.arguments):
                active.update(n for n in numbers if values[n].dtype in dtypes.INEXACT and values[n].spec.size)
                tape.append((graph.step, numbers, pullback))

        cotangents = {program.loss: graph.full((), 1, values[program.loss].dtype)} if program.loss in active else {}
        for graph.step, numbers, pullback in reversed(tape):
            if any(number in cotangents for number in numbers):
                gradients = pullback(*[cotangents.pop(number, None) for number in numbers])
                for number, gradient in zip(program.steps[graph.step].arguments, gradients, strict=True):
                    if gradient is not None and number in active:
                        gradient = _fitted(gradient, values[number])
                        cotangents[number] = cotangents[number] + gradient if number in cotangents else gradient
    except GradwireError as error:
        raise at_step(error, graph.step, program.steps[graph.step].name) from None

    wanted = [cotangents.get(n) or graph.full(values[n].shape, 0, values[n].dtype) for n in program.wrt]
    return Schedule(plan, graph, values[: len(program.inputs)], [values[program.loss], *wanted])


def _rounded(x: Node, dtype: DType) -> Node:
    """NumPy rounds a 16-bit result after each operation, and so do we."""
    if storage_dtype(dtype) == dtype:
        return x
    spec = Spec(x.shape, dtypes.FLOAT32)
    return x.graph.emit(lambda machine, a: [machine.rounded(a, dtype)], [x], [spec], workspace=4 * x.spec.nbytes)[0]


def _fitted(gradient: Node, like: Node) -> Node:
    """Undoes a step's broadcast and cast of its argument."""
    extra = len(gradient.shape) - len(like.shape)
    repeated = tuple(axis for axis, dim in enumerate(gradient.shape) if axis < extra or like.shape[axis - extra] != dim)
    return gradient.reduce("sum", repeated).reshape(like.shape).cast(like.dtype)
