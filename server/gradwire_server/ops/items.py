"""What counts as one item of each gradient call."""

import functools
import math
from collections.abc import Callable

from gradwire_graph.ops.gradients import GRADIENTS, FillDiagonalGrad, Gradient, LuUnpackGrad, ReduceGrad
from gradwire_graph.plans import Plan, once_per_plan
from gradwire_server.ops.fill_diagonal import Diagonal
from gradwire_server.ops.layout import MAX_FORMULA_CELLS, Layout

_SYNONYMS = {"max": "amax", "min": "amin"}


@once_per_plan
def layout_of(plan: Plan) -> Layout:
    if plan.op not in GRADIENTS:
        return Layout.of_whole(plan)
    if not all(spec.size for spec in plan.results):
        return Layout.of_nothing(plan)
    return LAYOUTS[plan.op](plan)


def _matrices(plan: Plan, temporaries: int) -> Layout:
    """An item is one matrix of the batch, with whatever goes with it."""
    gradient, batch_dims = _as_called(plan), len(plan.results[0].shape) - 2
    inputs = {name: plan.specs[name].shape[batch_dims:] if name in plan.read else () for name in gradient.tensors}
    return Layout.of(
        plan, gradient, inputs, *[spec.shape[batch_dims:] for spec in plan.results], temporaries=temporaries
    )


def _lu_unpack(plan: Plan) -> Layout:
    inputs = {name: plan.specs[name].shape[-2:] if name in plan.read else () for name in ("l_grad", "u_grad")}
    return Layout.of(plan, LuUnpackGrad(given=(*plan.read, "x")), inputs, plan.results[0].shape[-2:], temporaries=8)


def _fill_diagonal(plan: Plan) -> Layout:
    offset, wrap = plan.params["offset"], plan.params["wrap"]
    item = plan.specs["out_grad"].shape[plan.params["batch_dims"] :]
    if math.prod(item) == 1:
        item = (1, 1)  # leaves room for a batch axis, whatever the rank
    gradient, diagonal = FillDiagonalGrad(offset, wrap, batch_dims=1), Diagonal.of(item, offset, wrap)
    return Layout.of(plan, gradient, {"out_grad": item}, item, params=diagonal, temporaries=8)


def _reduction(plan: Plan) -> Layout:
    """An item has the shape (reduced, inner), so that kernels reduce one axis."""
    kind, shape = _SYNONYMS.get(plan.params["kind"], plan.params["kind"]), plan.specs["x"].shape
    reduced = [axis for axis in plan.params["axes"] if shape[axis] > 1]
    # Kept axes after the last reduced one stay innermost, and the other kept axes count the items.
    split = reduced[-1] + 1 if reduced else max(len(shape) - 1, 0)
    order = (*(axis for axis in range(split) if axis not in reduced), *reduced, *range(split, len(shape)))
    item = (math.prod(shape[axis] for axis in reduced), math.prod(shape[split:]))
    temporaries = {"sum": 0, "mean": 1, "prod": 20}.get(kind, 10)
    if kind != "sum" and math.prod(item) > MAX_FORMULA_CELLS:
        temporaries = 0 if plan.specs["x"].dtype == plan.compute else 2  # a kernel's casts in and out
    return Layout.of(
        plan,
        ReduceGrad(kind, axes=(1,)),
        {"x": item, "out_grad": (1, item[1])},
        item,
        params=(kind,),
        temporaries=temporaries,
        order=None if order == tuple(range(len(shape))) else order,
    )


def _as_called(plan: Plan) -> Gradient:
    return GRADIENTS[plan.op](**plan.params, given=plan.read)


LAYOUTS: dict[str, Callable[[Plan], Layout]] = {
    "inverse_grad": functools.partial(_matrices, temporaries=5),
    "lu_unpack_grad": _lu_unpack,
    "qr_grad": functools.partial(_matrices, temporaries=16),
    "reduce_grad": _reduction,
    "fill_diagonal_grad": _fill_diagonal,
    "solve_grad": functools.partial(_matrices, temporaries=8),
    "solve_triangular_grad": functools.partial(_matrices, temporaries=8),
    "cholesky_grad": functools.partial(_matrices, temporaries=8),
    "det_grad": functools.partial(_matrices, temporaries=24),
    "slogdet_grad": functools.partial(_matrices, temporaries=8),
}
