"""How a framework's backward pass becomes a `*_grad` call. It all follows from the names of the call's tensors.

`x` or `a` is the forward op's input, `NAME_grad` is the cotangent of the output NAME, and any other tensor is an
output. So `qr_grad(q, r, q_grad, r_grad, x)` belongs to an op with the outputs q and r, in that order.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from gradwire_graph.graph import Graph, as_step
from gradwire_graph.ops.gradients import GRADIENTS, Gradient
from gradwire_proto.spec import Spec

T = TypeVar("T")

_INPUT_NAMES = "x", "a"


@dataclass(frozen=True)
class Rule:
    gradient: Gradient  # given every tensor that the forward op can supply

    @classmethod
    def of(cls, name: str, *, without: str | None = None, **params: Hashable) -> "Rule":
        """For the call with this name and these attributes. `without` is an output that the forward op leaves out."""
        kind = GRADIENTS[name]
        given = tuple([tensor for tensor in kind.tensors if tensor.removesuffix("_grad") != without])
        return cls(kind(**params, given=given))

    def keep(self, inputs: Sequence[T], outputs: Sequence[T]) -> tuple[T, ...]:
        """Those whose values the gradient reads."""
        by_name = dict(zip(self._outputs, outputs, strict=True)) | dict.fromkeys(_INPUT_NAMES, inputs[0])
        return tuple([by_name[name] for name in self._kept])

    def tensors(self, inputs: Sequence[Spec], kept: Sequence[Any], cotangents: Sequence[Any]) -> dict[str, Any]:
        """The call's tensors, from what was kept and a cotangent or None for each output. An unread input is a Spec."""
        found = dict.fromkeys(_INPUT_NAMES, inputs[0]) | dict(zip(self._kept, kept, strict=True))
        found |= {f"{name}_grad": cotangent for name, cotangent in zip(self._outputs, cotangents, strict=True)}
        tensors: dict[str, Any] = {name: found[name] for name in self.gradient.given if found[name] is not None}
        # Mixed precision factorises a 16-bit matrix in float32, and a call takes the input in the dtype of the outputs.
        if output := next((name for name in self._outputs if name in tensors), None):
            dtype = tensors[output].dtype
            for name in tensors.keys() & _INPUT_NAMES:
                x = tensors[name]
                tensors[name] = Spec(x.shape, dtype) if isinstance(x, Spec) else x.astype(dtype, copy=False)
        return tensors

    def op_for(self, tensors: Mapping[str, Any], mapped: int) -> Gradient:
        """The op that takes these tensors, whose first `mapped` axes come from vmap.

        The rule's attributes do not count those axes, so the op's own `batch` adds them, innermost first.
        """
        op = dataclasses.replace(self.gradient, given=tuple(tensors))
        for axis in reversed(range(mapped if op.params else 0)):
            graph = Graph()
            stacks = [graph.input(Spec(x.shape[axis:], x.dtype)) for x in tensors.values()]
            op = as_step(op.batch(*stacks))[0].op  # type: ignore[assignment]
        return op

    @functools.cached_property
    def _outputs(self) -> tuple[str, ...]:
        names = [name.removesuffix("_grad") for name in self.gradient.given if name not in _INPUT_NAMES]
        return tuple(dict.fromkeys(names))

    @functools.cached_property
    def _kept(self) -> tuple[str, ...]:
        gradient = self.gradient
        return tuple([name for name in gradient.given if not name.endswith("_grad") and name not in gradient.unread])
