"""What counts as one item of each gradient call."""

import functools
import math
from collections.abc import Callable

from gradwire_graph.checks import Shape
from gradwire_graph.ops.gradients import GRADIENTS, FillDiagonalGrad, LuUnpackGrad, ReduceGrad
from gradwire_graph.plans import Plan, once_per_plan
from gradwire_proto.dtypes import BFLOAT16, FLOAT64, HALF
from gradwire_server.ops.fill_diagonal import Diagonal
from gradwire_server.ops.layout import MAX_FORMULA_ELEMENTS, Layout

_SYNONYMS = {"max": "amax", "min": "amin"}
_MASK_BYTES = 16  # for each element of an item: a formula's indices, and the bools that come of comparing them


@once_per_plan
def layout_of(plan: Plan) -> Layout:
    if plan.op not in GRADIENTS:
        return Layout.of_whole(plan)
    if not all(spec.size for spec in plan.results):
        return Layout.of_nothing(plan)
    return LAYOUTS[plan.op](plan)


def _matrices(plan: Plan, temporaries: float) -> Layout:
    """An item is one matrix of the batch, with whatever goes with it."""
    gradient, batch_dims = GRADIENTS[plan.op](**plan.params, given=plan.read), len(plan.results[0].shape) - 2
    inputs = {name: plan.specs[name].shape[batch_dims:] if name in plan.read else () for name in gradient.tensors}
    results = [spec.shape[batch_dims:] for spec in plan.results]
    # Row numbers and codes add to that, which shows only in the smallest matrices.
    return Layout.of(plan, gradient, inputs, *results, temporaries=temporaries + 8 / results[0][1])


def _inverse(plan: Plan) -> Layout:
    """In 16 bits, the casts come on top of the padded scratch space that the kernel for small matrices takes."""
    return _matrices(plan, temporaries=8 if plan.results[0].dtype in HALF and plan.results[0].shape[-1] <= 160 else 5)


def _lu_unpack(plan: Plan) -> Layout:
    inputs = {name: plan.specs[name].shape[-2:] if name in plan.read else () for name in ("l_grad", "u_grad")}
    gradient, item = LuUnpackGrad(given=(*plan.read, "x")), plan.results[0].shape[-2:]
    return Layout.of(plan, gradient, inputs, item, temporaries=_mask_temporaries(plan, item, copies=3))


def _fill_diagonal(plan: Plan) -> Layout:
    offset, wrap = plan.params["offset"], plan.params["wrap"]
    item = plan.specs["out_grad"].shape[plan.params["batch_dims"] :]
    if math.prod(item) == 1:
        item = (1, 1)  # leaves room for a batch axis, whatever the rank
    gradient, diagonal = FillDiagonalGrad(offset, wrap, batch_dims=1), Diagonal.of(item, offset, wrap)
    temporaries = _mask_temporaries(plan, item, copies=1)
    return Layout.of(plan, gradient, {"out_grad": item}, item, params=diagonal, temporaries=temporaries)


def _mask_temporaries(plan: Plan, item: Shape, copies: int) -> float:
    if math.prod(item) > MAX_FORMULA_ELEMENTS:
        return 0  # its kernel writes straight to the result
    return copies + _MASK_BYTES / plan.results[0].dtype.itemsize


def _reduction(plan: Plan) -> Layout:
    """An item has the shape (reduced, inner), so that kernels reduce one axis."""
    kind, shape = _SYNONYMS.get(plan.params["kind"], plan.params["kind"]), plan.specs["x"].shape
    reduced = [axis for axis in plan.params["axes"] if shape[axis] > 1]
    # Kept axes after the last reduced one stay innermost, and the other kept axes count the items.
    split = reduced[-1] + 1 if reduced else max(len(shape) - 1, 0)
    order = (*(axis for axis in range(split) if axis not in reduced), *reduced, *range(split, len(shape)))
    item = (math.prod(shape[axis] for axis in reduced), math.prod(shape[split:]))
    return Layout.of(
        plan,
        ReduceGrad(kind, axes=(1,)),
        {"x": item, "out_grad": (1, item[1])},
        item,
        params=(kind,),
        temporaries=_reduction_temporaries(plan, kind, *item),
        order=None if order == tuple(range(len(shape))) else order,
    )


def _reduction_temporaries(plan: Plan, kind: str, reduced: int, inner: int) -> float:
    dtype = plan.results[0].dtype
    # For the casts in and out. Rounding a double to bfloat16 takes several steps.
    casts = 0 if dtype == plan.compute else 5 if (dtype, plan.compute) == (BFLOAT16, FLOAT64) else 2
    if kind == "sum":
        return 0
    if kind == "mean":
        return casts + 3 / reduced  # it divides only the cotangent
    if reduced * inner > MAX_FORMULA_ELEMENTS:
        return casts
    return 20 if kind == "prod" else 10


LAYOUTS: dict[str, Callable[[Plan], Layout]] = {
    "inverse_grad": _inverse,
    "lu_unpack_grad": _lu_unpack,
    "qr_grad": functools.partial(_matrices, temporaries=16),
    "reduce_grad": _reduction,
    "fill_diagonal_grad": _fill_diagonal,
    "solve_grad": functools.partial(_matrices, temporaries=8),
    "solve_triangular_grad": functools.partial(_matrices, temporaries=8),
    "cholesky_grad": functools.partial(_matrices, temporaries=8),
    "det_grad": functools.partial(_matrices, temporaries=24),
    "slogdet_grad": functools.partial(_matrices, temporaries=8),
    "eigh_grad": functools.partial(_matrices, temporaries=16),
    "svd_grad": functools.partial(_matrices, temporaries=24),
    "lu_grad": functools.partial(_matrices, temporaries=16),
}
