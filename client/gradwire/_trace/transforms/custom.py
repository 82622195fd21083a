"""Functions with a backward pass of their own."""

import contextlib
import contextvars
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradwire._arguments import integers
from gradwire._trace.arrays.tracer import Tracer, located_trace, steps
from gradwire._trace.recorder.scopes import Closure, Scope
from gradwire._trace.recorder.trace import current_trace
from gradwire._trace.transforms.staging import (
    Flat,
    Type,
    as_tracer,
    check_function,
    matching,
    retyped,
    scope_for,
    stage,
)
from gradwire._trace.trees import Structure, flatten
from gradwire._trace.user_code.places import misuse
from gradwire_graph.graph import Node
from gradwire_graph.transforms import CustomVjp

# A call inside a `fwd` or a `bwd` takes its value from the function itself.
_is_in_rules = contextvars.ContextVar("is_in_rules", default=False)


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
        Where the function is differentiated, its value is `fwd`'s result.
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
        if not (inputs := [*map(as_tracer, leaves)]):
            return self._fun(*args)

        def arguments(leaves: Sequence[Tracer]) -> list[Any]:
            chosen = dict(zip(positions, structure.build(leaves), strict=True))
            return [chosen.get(index, argument) for index, argument in enumerate(args)]

        return self._record(arguments, inputs, structure)

    def _record(
        self, arguments: Callable[[Sequence[Tracer]], list[Any]], inputs: list[Tracer], structure: Structure
    ) -> Any:
        """`fwd` and `bwd` share a scope and run once, so that the value and the gradient see the same residuals."""
        assert self._rules
        (fwd, bwd), trace, types = self._rules, located_trace(), [*map(Type.of, inputs)]
        scope, leaves = scope_for(types, values=inputs)
        args = arguments(leaves)
        with _in_rules(scope):
            pair = fwd(*args)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise misuse(f"custom_vjp: fwd returned {flatten(pair)[1]}; expected a pair, (result, residuals)")

        flat = Flat(lambda *leaves: self._fun(*arguments(leaves)))
        plain = stage(flat, types, values=inputs)
        if not plain.outputs:
            return self._fun(*arguments(inputs))
        with _in_rules(scope):
            forward = _closure_so_far(scope, self._values(pair[0], flat.structure, plain.outputs))
            g = flat.structure.build([Tracer(scope.graph.input(each.spec)) for each in plain.outputs])
            found = bwd(*[args[index] for index in self._nondiff], pair[1], g)
            why = f"like the arguments of {self._name}"
            gradients = matching(found, structure, types, "custom_vjp: bwd's result", why)
        backward = trace.closure(scope, [x._node for x in gradients])

        captured = list(plain.closure.captures | forward.captures | backward.captures)
        op = CustomVjp(plain.closure.subgraph(captured), backward.subgraph(captured, len(inputs)))
        if not _is_in_rules.get() and (differentiated := forward.subgraph(captured)) != op.function:
            op = dataclasses.replace(op, forward=differentiated)
        return flat.structure.build(retyped(plain.outputs, steps(op, *inputs, *map(Tracer, captured))))

    def _values(self, result: Any, structure: Structure, types: Sequence[Type]) -> list[Node]:
        """The leaves of `fwd`'s result, which must be like the function's."""
        name, why = "custom_vjp: fwd's result", f"like that of {self._name}"
        if any(leaf is None for leaf in structure.leaves_of(result, name, why)):
            raise misuse(f"{name} is or holds None; expected {structure}, {why}")
        return [x._node for x in matching(result, structure, types, name, why)]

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


@contextlib.contextmanager
def _in_rules(scope: Scope) -> Iterator[None]:
    """`fwd` usually calls the function again. Each time that has one derivative fewer to give, so it ends."""
    token = _is_in_rules.set(True)
    try:
        with located_trace().inside(scope, -1):
            yield
    finally:
        _is_in_rules.reset(token)


def _closure_so_far(scope: Scope, outputs: Sequence[Node]) -> Closure:
    """Finishes a copy of the scope, so that the scope itself can go on."""
    finished = copy.copy(scope)
    finished.graph = copy.copy(scope.graph)
    return located_trace().closure(finished, outputs)
