"""From a graph to an executable. Each pass has a file of its own, and `_compile` calls them in order."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from gradwire_graph.derived import batched
from gradwire_graph.graph import Function, Node, Rewrite
from gradwire_graph.guards import Guards
from gradwire_graph.ops.decompositions import Eigh, Svd
from gradwire_graph.ops.reductions import Extreme
from gradwire_graph.ops.shape_ops import Move
from gradwire_graph.programs import expanded_program
from gradwire_graph.subgraph import every_op
from gradwire_graph.transforms import Expansion, Jacobian, expanded
from gradwire_server.compiler import linear_algebra, simplify, spectral
from gradwire_server.compiler.emit import emit
from gradwire_server.compiler.executable import Executable, Target
from gradwire_server.compiler.fault_codes import with_codes_as_output
from gradwire_server.compiler.fuse import fuse
from gradwire_server.compiler.inline import inline, pack_inputs
from gradwire_server.compiler.lower import lower
from gradwire_server.compiler.recompute import recompute
from gradwire_server.compiler.row_kernels import make_row_kernels, write_out_pair_sums
from gradwire_server.compiler.stages import sort_into_stages
from gradwire_server.compiler.sweeps import join_sweeps
from gradwire_server.compiler.tasks import unlink
from gradwire_server.compiler.tiles import cut_into_tiles
from gradwire_server.compiler.translate import translate

_RULES = simplify.joined(simplify.RULES, linear_algebra.RULES)
_SPECTRAL_RULES = simplify.joined(_RULES, spectral.RULES)


class Batch(NamedTuple):
    """Several calls of a function in one. The mapped inputs, and all the outputs, gain a first axis."""

    mapped: tuple[int, ...]
    size: int | None  # None leaves it to each run


class LengthNeededError(Exception):
    """A batch of this function can be compiled only for a given size."""


def compile_loss(
    function: Function,
    wrt: Sequence[int],
    target: Target,
    memory: float = math.inf,
    guards: Guards = Guards.OFF,
    *,
    flag: bool = False,
    batch: Batch | None = None,
) -> Executable:
    """Its outputs are the function's, and then the first one's gradient by each of the inputs that `wrt` numbers.

    With `flag`, a program that takes derivatives also says if any is not finite, in one more output. `batch` applies
    vmap to all of this, so that each call has a flag of its own.

    Jacobians are cut into smaller chunks until the program fits. How much fusion saves shows only once it is done.
    """
    has_jacobian, rules = any(isinstance(op, Jacobian) for op in every_op(function)), _rules_for(function)
    for unfused in 64 * memory, 4 * memory, memory / 4, memory / 32, 0:
        how = Expansion(rules, unfused, guards, flag)
        whole = expanded_program(function, wrt, how)
        if batch:
            if batch.size is None:
                raise LengthNeededError
            whole = expanded(batched(whole, batch.mapped, batch.size), Expansion(rules))
        executable = _compile(lower(whole, target), target)
        if executable.peak_bytes <= memory or not has_jacobian:
            break
    return executable


def compile_function(function: Function, target: Target, memory: float = math.inf) -> Executable:
    return compile_loss(function, (), target, memory)


def compile_items(function: Function, target: Target) -> Executable:
    """For a stack of any length if it can be, and else for one item. `function` is that of one item.

    If an item can fail, the last output has an int32 code for each, and a run raises nothing.
    """
    whole = expanded(function, Expansion(_RULES))
    return _compile(with_codes_as_output(lower(whole, target)), target)


def _rules_for(function: Function) -> dict[str, list[Rewrite]]:
    """Looking behind every product for eigenvectors takes time, so it is done only if there are any."""
    return _SPECTRAL_RULES if any(isinstance(op, Eigh | Svd) for op in every_op(function)) else _RULES


def _compile(function: Function, target: Target) -> Executable:
    translation = translate(function, target, partial(_compile, target=target))
    tasks = inline(translation.tasks)
    stages = sort_into_stages(pack_inputs(tasks) if target.cached else tasks, target)
    exact = _looks_for_ties(function)
    if target.gpu:
        stages = [write_out_pair_sums(stage) for stage in stages]
    stages = [stage for stage in recompute(stages, target, exact=exact) if stage]
    kernels = make_row_kernels(stages, target, exact=exact) if target.gpu else stages
    tilings = cut_into_tiles(fuse(kernels, target), target)
    emitted = emit(join_sweeps(tilings, target.gpu) if target.gpu else tilings, target)
    unlink(translation.tasks, *stages)
    return Executable(
        inputs=[node.spec for node in function.inputs],
        outputs=[node.spec for node in function.outputs],
        stages=emitted.stages,
        constants=translation.constants,
        checks=translation.checks,
        arena_bytes=emitted.arena_bytes,
        scratch_bytes=emitted.scratch_bytes,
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
