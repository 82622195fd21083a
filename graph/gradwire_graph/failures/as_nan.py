"""For `invalid="nan"`: an item that fails gets NaN, and the call goes on."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradwire_graph.failures.kept import Keep
from gradwire_graph.graph import Function, Graph, Node, Op, Rewrite, Stackwise, Step, apply, where
from gradwire_graph.ops.elementwise import Elementwise
from gradwire_graph.ops.factorisations import FAULTS, Checked
from gradwire_graph.ops.indexing import Gather, Index
from gradwire_graph.ops.powers import IntegerPower
from gradwire_graph.ops.shape_ops import Move
from gradwire_graph.subgraph import HigherOrder, every_op
from gradwire_proto.dtypes import BOOL, INEXACT, Array
from gradwire_proto.spec import Spec


class InvalidAsNan(Stackwise):
    """x itself. Wherever it stands, and whether or not it is read, it applies to the whole program."""

    name, is_kept = "invalid_as_nan", True

    def infer(self, x: Spec) -> Spec:
        return x

    def body(self, x: Node) -> Node:
        return x


def gives_nan(function: Function) -> bool:
    kept = [step[0].op for step in function.steps if step[0].op.is_kept]
    inner = [each.function for op in kept if isinstance(op, HigherOrder) for each in op.subgraphs().values()]
    return InvalidAsNan() in kept or any(map(gives_nan, inner))


def _nan_for_matrices(op: Checked, x: Node, codes: Node) -> Node | None:
    if op.fault not in FAULTS:
        return None
    return where(_trailing(codes, len(x.shape)).equals(0), x, math.nan)


def _nan_where_undefined(op: Op, x: Node, mask: Node) -> Node:
    return where(mask, math.nan, x)


# These run after differentiation, so they also cover the checks in derivative rules.
NAN_RULES: dict[str, list[Rewrite]] = {"checked": [_nan_for_matrices], "undefined": [_nan_where_undefined]}


def evaluate_check(op: Checked, x: Array, codes: Array) -> Array:
    """As `NAN_RULES`, for the reference evaluator."""
    if op.fault not in FAULTS:
        return op.evaluate(x, codes)
    return np.where(codes.reshape(codes.shape + (1,) * (x.ndim - codes.ndim)) == 0, x, np.nan)


class _Spoiled(NamedTuple):
    """Of an array of integers or bools, which cannot hold NaN."""

    mask: Node  # the elements that come from an invalid index or power
    causes: tuple[Node, ...]  # the steps that would have failed for those


def with_nan_for_integers(function: Function) -> Function:
    """An invalid index or integer power has no floating result, so the first floats that come from it are NaN.

    In `x[labels[i]]`, a mask follows each i that is out of range through `labels`, and those rows of x become NaN.
    If it reaches an output of the function as an integer, nothing could show it, so the call still fails.
    """
    if not any(isinstance(op, Index | IntegerPower) for op in every_op(function)):
        return function
    spoiled: dict[Node, _Spoiled] = {}
    with Graph() as graph:
        copies = {node: graph.input(node.spec) for node in function.inputs}
        for step in function.steps:
            op, graph.origin = step[0].op, step[0].origin
            inputs = tuple([copies[node] for node in step[0].inputs])
            results, own = _applied(graph, op, inputs)
            copies.update(zip(step, results, strict=True))
            earlier = [spoiled.get(node) for node in step[0].inputs]
            for node in step:
                if not node.spec.size or not (own or any(earlier)):
                    continue
                masks = ([_followed(node, inputs, earlier)] if any(earlier) else []) + ([own.mask] if own else [])
                mask = _any(masks).broadcast_to(node.shape)
                if node.dtype in INEXACT:  # as a factor, so that the derivative is NaN too
                    copies[node] *= where(mask, math.nan, graph.constant(1, node.dtype))
                else:
                    causes = [cause for each in (*earlier, own) if each for cause in each.causes]
                    spoiled[node] = _Spoiled(mask, tuple(dict.fromkeys(causes)))
        if causes := [cause for node in function.outputs if node in spoiled for cause in spoiled[node].causes]:
            Keep()(*causes)
        return graph.finish([copies[node] for node in function.outputs])


def _applied(graph: Graph, op: Op, inputs: tuple[Node, ...]) -> tuple[Step, _Spoiled | None]:
    """The op's results without its check, and the elements that would have failed that."""
    if isinstance(op, HigherOrder):
        return graph.add(op.with_functions(with_nan_for_integers), inputs), None
    step = graph.add(op, inputs)
    if isinstance(op, Index):
        outside = op.is_outside(inputs[0])
        return (where(outside, 0, op.counted_from_start(inputs[0])),), _Spoiled(outside, step)
    if isinstance(op, IntegerPower):
        base, exponent = inputs
        return op.results(base, apply("maximum", exponent, 0)), _Spoiled(exponent < 0, step)
    return step, None


def _followed(out: Node, inputs: Step, earlier: Sequence[_Spoiled | None]) -> Node:
    """The elements of a result that come from spoiled ones. For an op that mixes elements, that is all of them."""
    op, masks = out.op, [each.mask for each in earlier if each]
    if isinstance(op, Elementwise | Index | IntegerPower):
        return _any(masks)
    if isinstance(op, Move):
        pairs = zip(inputs, earlier, strict=True)
        return op(*[each.mask if each else x.graph.full(x.shape, False, BOOL) for x, each in pairs])
    if isinstance(op, Gather):
        table, index = earlier
        by_table = [op(table.mask, inputs[1])] if table else []
        return _any(by_table + ([_trailing(index.mask, len(out.shape))] if index else []))
    return _any([mask.reduce("max", *range(len(mask.shape))) for mask in masks])


def _trailing(x: Node, rank: int) -> Node:
    """With axes of length 1 after its own."""
    return x.reshape(x.shape + (1,) * (rank - len(x.shape)))


def _any(masks: Sequence[Node]) -> Node:
    return functools.reduce(operator.or_, masks)
