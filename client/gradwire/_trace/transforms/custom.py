"""Functions with a backward pass of their own."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from gradwire._arguments import integers
from gradwire._trace.places import misuse
from gradwire._trace.trace import current_trace
from gradwire._trace.tracer import Tracer, steps
from gradwire._trace.transforms.staging import Flat, Type, as_tracer, check_function, matching, retyped, stage
from gradwire._trace.trees import Structure, flatten
from gradwire_graph.transforms import CustomVjp


class custom_vjp:
    """A decorator for a function whose derivative is given with `defvjp`.

    The arguments at `nondiff_argnums` may be anything, and get no gradient from the backward function.
    """

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        check_function("custom_vjp", fun)
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._name = fun, getattr(fun, "__name__", "the function")
        self._nondiff = sorted(integers("custom_vjp", "nondiff_argnums", nondiff_argnums))
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` gives `(result, residuals)`. `bwd(*nondiff, residuals, g)` gives a tuple of gradients.

        The tuple has a tree, or None for zero, for each argument that is not in `nondiff_argnums`.
        """
        check_function("defvjp", fwd)
        check_function("defvjp", bwd)
        self._rules = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace = current_trace()
        if trace is None or trace.order <= 0:
            return self._fun(*args, **kwargs)
        if self._rules is None:
            raise misuse(f"custom_vjp: {self._name} has no derivative yet; give it one with defvjp")
        args = self._positional(args, kwargs)
        positions = [index for index in range(len(args)) if index not in self._nondiff]
        leaves, structure = flatten(tuple([args[index] for index in positions]))
        inputs = [*map(as_tracer, leaves)]
        types = [*map(Type.of, inputs)]

        def arguments(leaves: Sequence[Tracer]) -> list[Any]:
            chosen = dict(zip(positions, structure.build(leaves), strict=True))
            return [chosen.get(index, argument) for index, argument in enumerate(args)]

        def gradients(*leaves: Tracer) -> list[Tracer]:
            return self._backward(arguments(leaves), flat.structure.build(leaves[len(types) :]), structure, types)

        flat = Flat(lambda *leaves: self._fun(*arguments(leaves)))
        forward = stage(flat, types, values=inputs)
        if not inputs or not forward.outputs:
            return self._fun(*args)
        # `fwd` usually calls this function again. Each time it has one derivative fewer to give, so that ends.
        backward = stage(gradients, [*types, *[Type(each.spec) for each in forward.outputs]], -1, inputs)
        captured = list(forward.closure.captures | backward.closure.captures)
        op = CustomVjp(forward.closure.subgraph(captured), backward.closure.subgraph(captured, len(inputs)))
        return flat.structure.build(retyped(forward.outputs, steps(op, *inputs, *map(Tracer, captured))))

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """With the defaults too, so that the backward function always has the same number of gradients to give."""
        bound = inspect.signature(self._fun).bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise misuse(
                f"custom_vjp: {self._name} has keyword-only arguments, {list(bound.kwargs)}; make them positional"
            )
        if any(not 0 <= index < len(bound.args) for index in self._nondiff):
            raise misuse(f"custom_vjp: nondiff_argnums is {self._nondiff}, but there are {len(bound.args)} arguments")
        return bound.args

    def _backward(self, args: list[Any], g: Any, structure: Structure, types: list[Type]) -> list[Tracer]:
        assert self._rules
        fwd, bwd = self._rules
        pair = fwd(*args)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise misuse(f"custom_vjp: fwd returned {flatten(pair)[1]}; expected a pair, (result, residuals)")
        found = bwd(*[args[index] for index in self._nondiff], pair[1], g)
        return matching(found, structure, types, "custom_vjp: bwd's result", f"like the arguments of {self._name}")
