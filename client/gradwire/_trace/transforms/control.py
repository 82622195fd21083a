"""Branches, and control over the backward pass. Outside a trace they just run on NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import Tracer, common_dtype, has_tracer, lift, located_trace, step, steps
from gradwire._trace.recorder.scopes import Scope
from gradwire._trace.recorder.trace import current_trace
from gradwire._trace.state.bodies import checked_body
from gradwire._trace.state.reports import Sharing
from gradwire._trace.transforms.staging import Flat, Type, as_tracer, check_function, named_after, retyped, stage
from gradwire._trace.trees import flatten, map_leaves
from gradwire._trace.user_code.places import misuse
from gradwire_graph.transforms import OPS, Checkpoint, Cond
from gradwire_proto.dtypes import BOOL, INEXACT
from gradwire_proto.spec import Spec

_BRANCHES = Sharing(
    "cond: a branch",
    "both branches are traced, whichever is taken",
    "or draw before the cond",
    "do that outside the cond, with values that the branches return",
)


def cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`, where `pred` may be traced.

    Only the chosen branch runs, so unlike `np.where` the other can give no NaN and raise no error.
    """
    check_function("cond", true_fun)
    check_function("cond", false_fun)
    if np.size(pred) != 1:
        raise misuse(f"cond: pred has shape {np.shape(pred)}; expected one value, or use np.where for each element")
    if not (current_trace() and has_tracer(pred)):
        return true_fun(*operands) if pred else false_fun(*operands)

    trace, scopes = located_trace(), (Scope(), Scope())
    with trace.inside(scopes[0]):
        leaves, structure = flatten(_branch(true_fun, operands))
        if_true = [*map(as_tracer, leaves)]
    with trace.inside(scopes[1]):
        leaves = structure.leaves_of(_branch(false_fun, operands), "cond: false_fun's result", "like true_fun's")
        if_false = [*map(as_tracer, leaves)]
    types = [*map(_either, structure.paths(), if_true, if_false)]

    closures = []
    for scope, outputs in zip(scopes, (if_true, if_false), strict=True):
        with trace.inside(scope):
            nodes = [lift(x, each.spec.dtype)._node for x, each in zip(outputs, types, strict=True)]
        closures.append(trace.closure(scope, nodes))
    captured = list(closures[0].captures | closures[1].captures)
    op = Cond(*[closure.subgraph(captured) for closure in closures])
    return structure.build(retyped(types, steps(op, lift(np.reshape(pred, ()), BOOL), *map(Tracer, captured))))


def checkpoint(fun: Callable[..., Any], *, static_argnums: int | Sequence[int] = ()) -> Callable[..., Any]:
    """`fun`, but the backward pass computes its intermediate values again instead of keeping them.

    Around a `scan` or its body, it makes memory grow as the square root of the length. `static_argnums` changes
    nothing, since plain arguments always reach `fun` as they are.
    """

    @named_after("checkpoint", fun)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not current_trace():
            return fun(*args, **kwargs)
        flat = Flat(lambda: fun(*args, **kwargs))
        results = stage(flat, []).apply(Checkpoint, [])
        return flat.structure.build(results)

    return checkpointed


def stop_gradient(x: Any) -> Any:
    """The same tree, as a constant to every derivative."""
    return map_leaves(_stopped, x) if current_trace() else x


def _branch(fun: Callable[..., Any], operands: Sequence[Any]) -> Any:
    roots = [("fun", fun), *[(f"operand {index}", each) for index, each in enumerate(operands)]]
    return checked_body(_BRANCHES, roots, lambda: fun(*operands), may_not_run=True)


def _stopped(leaf: Any) -> Any:
    if not isinstance(leaf, Tracer) or leaf.dtype not in INEXACT:
        return leaf
    return Type.of(leaf).tracer(step(OPS["stop_gradient"](), leaf)._node)


def _either(path: str, a: Tracer, b: Tracer) -> Type:
    if a.shape != b.shape:
        raise misuse(f"cond: false_fun's result{path} has shape {b.shape}; expected {a.shape}, like true_fun's")
    samples = [x if x._weak else np.zeros(1, x.dtype) for x in (a, b)]  # neither tracer is in scope here
    return Type(Spec(a.shape, common_dtype(*samples)), a._weak and b._weak, a._array and b._array)
