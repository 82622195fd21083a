"""A `*_grad` call as a stack of items, and the graph that computes one of them.

An `inverse_grad` of shape (100, 8, 8) is 100 items of shape (8, 8). Calls whose items are alike share a program,
however many items each has.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gradwire_graph.graph import Function, Graph, Node, apply, where
from gradwire_graph.ops.factorisations import Checked
from gradwire_graph.ops.gradients import GRADIENTS, Gradient
from gradwire_graph.ops.sources import indices
from gradwire_graph.plans import Plan, once_per_plan
from gradwire_proto.dtypes import FLOAT64, INT32, REAL, Contents, DType
from gradwire_proto.errors import GradwireError, InvalidArgumentError
from gradwire_proto.spec import Spec


class Items(NamedTuple):
    count: int  # type: ignore[assignment]  # zero if the results are empty, or are zeros whatever the call holds
    gradient: Gradient  # as it applies to one item
    specs: tuple[Spec, ...]  # of one item of each of its tensors
    key: bytes  # equal for items that are alike

    def function(self) -> Function:
        """Of the tensors whose values are read."""
        graph, gradient = Graph(), self.gradient
        tensors = {
            name: graph.full(spec.shape, 0, spec.dtype) if name in gradient.unread else graph.input(spec)
            for name, spec in zip(gradient.names, self.specs, strict=True)
        }
        results = gradient.results(*tensors.values())
        if results[0].dtype.kind in "iu" and tensors["out_grad"].dtype != results[0].dtype:
            codes = _inexact_element(tensors["out_grad"], results[0].dtype)
            results = Checked("inexact").results(results[0], codes)
        return graph.finish(results)


@once_per_plan
def items_of(plan: Plan) -> Items:
    gradient = GRADIENTS[plan.op](**plan.params, given=tuple(plan.specs))
    if not plan.read or not all(spec.size for spec in plan.results):
        return Items(0, gradient, (), b"")
    count, gradient, shapes = gradient.as_items(*plan.specs.values())
    specs = tuple(Spec(shape, spec.dtype) for shape, spec in zip(shapes, plan.specs.values(), strict=True))
    return Items(count, gradient, specs, repr((plan.op, vars(gradient), specs)).encode())


def error_of_item(plan: Plan, contents: Mapping[str, Contents], item: int, code: int) -> GradwireError:
    """Puts into words the fault code of one of a call's items."""
    if fault := GRADIENTS[plan.op].fault:
        error = Checked(fault).error(plan.results[0].shape[:-2], item, code)
        return error._reworded(f"{plan.op}: {error}")
    cotangents = np.frombuffer(contents["out_grad"], plan.specs["out_grad"].dtype).reshape(items_of(plan).count, -1)
    return InvalidArgumentError(
        f"{plan.op}: out_grad holds {cotangents[item, code - 1]}, which x's dtype {plan.results[0].dtype} cannot hold; "
        "cast x to a wider dtype"
    )


def _inexact_element(values: Node, dtype: DType) -> Node:
    """The position, from 1, of the first value that an integer dtype cannot hold, or 0 if it holds them all.

    An integer cannot round: 0.5 or 300 in an int8 would just be a wrong gradient.
    """
    flat, limits = values.reshape((math.prod(values.shape),)), np.iinfo(dtype)
    if flat.dtype in REAL:
        flat = flat.astype(FLOAT64)
        fits = apply("floor", flat).equals(flat) & (flat >= float(limits.min)) & (flat < float(limits.max + 1))
    else:
        flat = flat.astype(INT32) if flat.dtype.kind == "b" else flat
        own = np.iinfo(flat.dtype)
        fits = (flat >= max(limits.min, own.min)) & (flat <= min(limits.max, own.max))
    (position,) = indices(flat.graph, flat.shape)
    first = where(fits, flat.shape[0], position).reduce("min", 0)
    return where(first < flat.shape[0], first + 1, 0).astype(INT32)
