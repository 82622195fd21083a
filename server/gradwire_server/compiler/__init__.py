"""From a graph to an executable. Each pass has a file of its own, and `_compile` calls them in order."""

from collections.abc import Sequence

from gradwire_graph.autodiff import value_and_grad
from gradwire_graph.graph import Function, Node
from gradwire_graph.ops.reductions import Extreme
from gradwire_graph.ops.shape_ops import Move
from gradwire_graph.precision import widened
from gradwire_server.compiler import linear_algebra, simplify
from gradwire_server.compiler.emit import emit
from gradwire_server.compiler.executable import Executable, Target
from gradwire_server.compiler.fuse import fuse
from gradwire_server.compiler.inline import inline, pack_inputs
from gradwire_server.compiler.lower import lower
from gradwire_server.compiler.recompute import recompute
from gradwire_server.compiler.stages import sort_into_stages
from gradwire_server.compiler.tasks import unlink
from gradwire_server.compiler.tiles import cut_into_tiles
from gradwire_server.compiler.translate import translate

_RULES = simplify.joined(simplify.RULES, linear_algebra.RULES)


def compile_loss(function: Function, wrt: Sequence[int], target: Target) -> Executable:
    """Its outputs are the loss, and then the gradient by each of the inputs that `wrt` numbers."""
    return _compile(value_and_grad(function, wrt, _RULES), target)


def compile_function(function: Function, target: Target) -> Executable:
    return _compile(widened(function), target)


def _compile(function: Function, target: Target) -> Executable:
    function = lower(function, target)
    translation = translate(function, target)
    tasks = inline(translation.tasks)
    stages = sort_into_stages(pack_inputs(tasks) if target.cached else tasks, target)
    stages = recompute(stages, target, exact=_looks_for_ties(function))
    emitted = emit(cut_into_tiles(fuse(stages, target), target), target)
    unlink(translation.tasks, *stages)
    return Executable(
        inputs=[node.spec for node in function.inputs],
        outputs=[node.spec for node in function.outputs],
        stages=emitted.stages,
        constants=translation.constants,
        checks=translation.checks,
        arena_bytes=emitted.arena_bytes,
        scratch_bytes=max((stage.parts * stage.scratch_bytes for stage in emitted.stages), default=0),
        workspace_bytes=emitted.workspace_bytes,
        fault_bytes=translation.fault_bytes,
    )


def _looks_for_ties(function: Function) -> bool:
    """The gradient of a maximum finds the elements that equal it."""

    def is_extreme(node: Node) -> bool:
        while isinstance(node.op, Move):
            node = node.inputs[0]
        return isinstance(node.op, Extreme)

    comparisons = [step[0].inputs for step in function.steps if step[0].op.name == "equal"]
    return any(all(node.op.name != "constant" for node in pair) and any(map(is_extreme, pair)) for pair in comparisons)
