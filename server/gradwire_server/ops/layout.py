"""A call as a stack of items, so that calls can be joined into batches and cut into parts."""

import functools
import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwire_graph.checks import Shape
from gradwire_graph.ops.gradients import Gradient
from gradwire_graph.plans import Plan
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array, Contents, DType
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

# A formula takes up to many times an item's size in workspace. Past this, a kernel is used if there is one.
MAX_FORMULA_ELEMENTS = 1 << 23

# A type of each size, for ops that move values without looking at them.
WORDS: dict[int, DType] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)} | {16: dtypes.COMPLEX128}


@dataclass(frozen=True)
class Signature:
    """What one item of a call looks like. Calls with equal signatures run in one launch."""

    op: str
    params: tuple[Any, ...]  # what a hand-written kernel needs to know of the op's attributes
    inputs: tuple[Spec | None, ...]  # in the order of the op's tensors, with None for those that are not read
    results: tuple[Spec, ...]
    compute: DType
    gradient: Gradient | None = None  # the op, as it applies to stacks of such items
    workspace: int = 0  # the bytes that its formula needs for one item

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.op, self.params, self.inputs, self.results, self.compute))

    @functools.cached_property
    def bytes_cast(self) -> int:
        """The size of the inputs and results that are not in the compute dtype."""
        return sum(spec.nbytes for spec in self.inputs + self.results if spec and spec.dtype != self.compute)

    @functools.cached_property
    def bytes_moved(self) -> int:
        return sum(spec.nbytes for spec in self.inputs + self.results if spec is not None)


@dataclass(frozen=True)
class Layout:
    """How a call's arguments become `count` items, and its results come back from them."""

    plan: Plan
    signature: Signature
    count: int
    names: tuple[str, ...]  # the argument behind each input of the signature
    order: tuple[int, ...] | None  # the order in which the items hold the axes of x and the result

    def __post_init__(self) -> None:
        object.__setattr__(self, "plan", weakref.proxy(self.plan))  # the plan keeps its layout

    @classmethod
    def of(
        cls,
        plan: Plan,
        gradient: Gradient,
        inputs: Mapping[str, Shape],
        *results: Shape,
        params: tuple[Any, ...] = (),
        temporaries: float,
        order: tuple[int, ...] | None = None,
    ) -> "Layout":
        """Lay out a call, given the op for its stacks, and the shape of one item of each input and of each result.

        `temporaries` bounds the formula's workspace, in arrays the size of the largest item. An op that only moves
        elements gets its inputs in the result's dtype and sees them as words, whatever they hold.
        """
        word = WORDS[plan.results[0].dtype.itemsize] if gradient.moves_only else None
        compute = plan.compute if word is None else word

        def item(shape: Shape, whole: Spec) -> Spec:
            return Spec(shape, whole.dtype if word is None else word)

        items = {name: item(shape, plan.specs[name]) if name in plan.read else None for name, shape in inputs.items()}
        outputs = tuple(map(item, results, plan.results))
        largest = max(spec.size for spec in (*outputs, *items.values()) if spec)
        workspace = math.ceil(temporaries * largest) * compute.itemsize
        signature = Signature(plan.op, params, tuple(items.values()), outputs, compute, gradient, workspace)
        return cls(plan, signature, plan.results[0].size // outputs[0].size, tuple(inputs), order)

    @classmethod
    def of_nothing(cls, plan: Plan) -> "Layout":
        """A call whose results are empty, or surely zero, has no items, and never reaches a back end."""
        return cls(plan, Signature(plan.op, (), (), (), plan.compute), 0, (), None)

    @classmethod
    def of_whole(cls, plan: Plan) -> "Layout":
        """A program is one item, with no inputs to stack."""
        return cls(plan, Signature(plan.op, (), (), (), plan.compute), 1, (), None)

    @property
    def item_workspace(self) -> int:
        return self.signature.workspace

    @functools.cached_property
    def item_bytes(self) -> int:
        """The larger of what goes to the device for one item, and what comes back."""
        sides = (self.signature.inputs, self.signature.results)
        return max(1, *(sum(spec.nbytes for spec in side if spec is not None) for side in sides))

    @functools.cached_property
    def copied_bytes(self) -> int:
        """The memory that `to_items` and `from_items` take."""
        dtype = self.plan.results[0].dtype
        # Rounding to bfloat16, and checking that integers are exact, take several wide temporaries.
        each = dtype.itemsize + (32 if dtype == dtypes.BFLOAT16 or dtype.kind in "iu" else 0)
        converted = sum(self.count * item.size * each for name, item in self._inputs if self._converts(name))
        return converted + (self.plan.input_bytes + self.plan.result_bytes if self.order else 0)

    @functools.cached_property
    def rearranges(self) -> bool:
        """Whether `to_items` and `from_items` do anything. Mostly a tensor's contents are its items as they stand."""
        return self.order is not None or any(self._converts(name) for name, _ in self._inputs)

    def to_items(self, contents: Mapping[str, Contents]) -> dict[str, Contents]:
        stacks: dict[str, Contents] = {}
        for name, _ in self._inputs:
            spec = self.plan.specs[name]
            array: Array = np.ndarray(spec.shape, spec.dtype, contents[name])
            if self.order is not None and name == "x":
                array = array.transpose(self.order)
            if self._converts(name):
                array = _convert(f"{self.plan.op}: {name}", array, self.plan.results[0].dtype)
            stacks[name] = dtypes.contents_of(array)
        return stacks

    def from_items(self, stack: memoryview, result: Spec) -> memoryview:
        if self.order is None:
            return stack
        permuted: Array = np.ndarray([result.shape[axis] for axis in self.order], result.dtype, stack)
        return dtypes.contents_of(permuted.transpose(np.argsort(self.order)))

    @functools.cached_property
    def _inputs(self) -> list[tuple[str, Spec]]:
        return [(name, item) for name, item in zip(self.names, self.signature.inputs, strict=True) if item]

    def _converts(self, name: str) -> bool:
        gradient = self.signature.gradient
        return (
            gradient is not None and gradient.moves_only and self.plan.specs[name].dtype != self.plan.results[0].dtype
        )


def _convert(name: str, values: Array, dtype: DType) -> Array:
    converted = np.empty(values.shape, dtype)
    with np.errstate(all="ignore"):
        dtypes.round_into(converted, values)
        if dtype.kind in "iu":
            # An integer cannot round: 0.5 or 300 in an int8 would just be a wrong gradient.
            exact = values.astype(dtypes.FLOAT64) if values.dtype in dtypes.REAL else values
            lost = (converted.astype(exact.dtype) != exact) | ((converted < 0) != (exact < 0))
            if lost.any():
                raise InvalidArgumentError(
                    f"{name} holds {values[lost][0]}, which x's dtype {dtype} cannot hold; cast x to a wider dtype"
                )
    return converted
