"""Derivatives inside a traced function. Complex ones follow PyTorch: a gradient points the way of steepest ascent."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradwire._arguments import Argnums, flag
from gradwire._trace.arrays.labels import library_of
from gradwire._trace.arrays.tracer import Tracer, lift, literal, step
from gradwire._trace.recorder.trace import Trace, current_trace
from gradwire._trace.transforms.derived_fields import with_derived_fields
from gradwire._trace.transforms.staging import (
    Staged,
    Type,
    as_tracer,
    check_function,
    matching,
    named_after,
    retyped,
    stage,
    zeros,
)
from gradwire._trace.trees import Structure, flatten
from gradwire._trace.user_code.places import misuse, untraceable
from gradwire_graph.ops.shape_ops import Reshape
from gradwire_graph.subgraph import every_op
from gradwire_graph.transforms import OPS, CustomVjp, Jacobian, Jvp, Vjp
from gradwire_proto.dtypes import INEXACT, REAL, DType

# Forward mode differentiates the reverse rule, so to a custom_vjp it counts as two derivatives.
_FORWARD = 2
_NO_JACOBIAN = (
    "a function from complex numbers to complex numbers has one Jacobian only if it is holomorphic; "
    "set holomorphic=True"
)
_NO_HESSIAN = "a function of complex numbers has one Hessian only with holomorphic=True; for a real loss use hvp"


def value_and_grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives `fun`'s value, a real scalar, and its gradient by the arguments at `argnums`.

    With `has_aux`, `fun` returns `(value, aux)`, and the result is `((value, aux), gradient)`.
    """
    return _gradient("value_and_grad", fun, argnums, has_aux, with_value=True)


def grad(fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """As `value_and_grad`, without the value. With `has_aux`, the result is `(gradient, aux)`."""
    return _gradient("grad", fun, argnums, has_aux, with_value=False)


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and a function from its cotangent to a tuple with the gradient of each primal."""
    call = _FlatFunction.of_all("vjp", fun, primals, has_aux)
    staged, order = call.stage(_FORWARD), call.trace.order
    make = functools.partial(Vjp, variables=len(call.variables))

    def pull_back(cotangent: Any) -> Any:
        if _trace_for("vjp").order > order + 1 and _has_custom_vjp(staged):
            raise untraceable(
                "the pullback of a custom_vjp is differentiated twice", "call vjp inside those transforms"
            )
        types = staged.outputs[: call.outputs.size]
        cotangents = matching(cotangent, call.outputs, types, "vjp: the cotangent", "like the function's result")
        return call.gradients(staged.apply(make, call.variables, *cotangents)[len(staged.outputs) :])

    results = staged.apply(make, call.variables)
    return call.outputs.build(results), pull_back, *call.aux_in(results)


def jvp(
    fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`fun(*primals)`, and its derivative in the direction of the tangents."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise misuse("jvp: primals and tangents must each be a tuple, with an item for each argument")
    call = _FlatFunction.of_all("jvp", fun, primals, has_aux)
    changes = matching(tangents, call.structure, call.types, "jvp: tangents", "like the primals")
    staged = call.stage(_FORWARD)
    results = staged.apply(functools.partial(Jvp, variables=len(changes)), call.variables, *changes)
    return call.outputs.build(results), call.outputs.build(results[len(staged.outputs) :]), *call.aux_in(results)


def jacobian(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """A function that gives the Jacobian of `fun`: for each leaf of the result, a tree like the argument.

    A block has the axes of its result and then those of its argument. It is computed by rows or by columns,
    whichever are fewer. A function from complex numbers to complex numbers must be declared `holomorphic`.
    """
    return _jacobian("jacobian", fun, argnums, has_aux, holomorphic)


def hessian(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """A function that gives the Jacobian of the Jacobian of `fun`."""
    first = _jacobian("hessian", fun, argnums, has_aux, holomorphic)
    return _jacobian("hessian", first, argnums, has_aux, holomorphic)


def hvp(fun: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `(x, v, *others)` that gives the Hessian of `fun(x, *others)` by x, times v."""

    def product(x: Any, v: Any, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten(x)
        v = structure.build(matching(v, structure, [Type.of(lift(leaf)) for leaf in leaves], "v", "like x"))
        return jvp(lambda x: grad(fun)(x, *args, **kwargs), (x,), (v,))[1]

    return product


def checked_loss(result: Any) -> Any:
    """What a function has returned to have its gradient taken."""
    is_array = isinstance(result, Tracer | np.ndarray | np.generic | float) or hasattr(result, "_traced_in")
    loss = lift(result) if is_array or library_of(result) else None
    if loss is None or loss.size != 1 or loss.dtype not in REAL:
        got = type(result).__name__ if loss is None else f"an array of shape {loss.shape} and dtype {loss.dtype}"
        advice = ", or has_aux=True for a pair" if isinstance(result, tuple) else ", such as np.sum(x).real"
        raise misuse(f"the function returned {got}; expected a real floating-point scalar{advice}")
    return step(Reshape(()), loss) if loss.shape else loss


def split_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise misuse(f"has_aux is set, but the function returned {flatten(result)[1]}; expected a pair, (value, aux)")
    return result[0], result[1]


def no_gradient(name: str, dtype: DType) -> str:
    return f"{name} has dtype {dtype}, which has no gradient; cast it to float32 or float64"


class _FlatFunction:
    """One call of a function, as a function from the leaves of its chosen arguments to those of its result and aux."""

    outputs: Structure
    aux: Structure

    def __init__(
        self,
        name: str,
        fun: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        argnums: Argnums,
        has_aux: bool,
    ) -> None:
        self.name, self.trace = name, _trace_for(name)
        self._fun, self._args, self._kwargs = fun, args, kwargs
        self._argnums, self._has_aux = argnums, flag(name, "has_aux", has_aux)
        self._positions = argnums.positions(name, len(args))
        leaves, self.structure = flatten(tuple([args[position] for position in self._positions]))
        self.variables = [*map(as_tracer, leaves)]
        self.types = [*map(Type.of, self.variables)]
        for index, x in enumerate(self.variables):
            if x.dtype not in INEXACT:
                trees = zip(self._positions, self.structure.children, strict=True)
                names = [f"{name}: argument {position}{path}" for position, tree in trees for path in tree.paths()]
                raise misuse(no_gradient(names[index], x.dtype))

    @classmethod
    def of_all(cls, name: str, fun: Callable[..., Any], args: Sequence[Any], has_aux: bool) -> "_FlatFunction":
        check_function(name, fun)
        return cls(name, fun, args, {}, Argnums(tuple(range(len(args))), several=True), has_aux)

    def __call__(self, *leaves: Tracer, check: Callable[[Any], Any] = lambda result: result) -> list[Any]:
        chosen = dict(zip(self._positions, with_derived_fields(self.structure.build(leaves)), strict=True))
        args = [chosen.get(position, argument) for position, argument in enumerate(self._args)]
        result, aux = split_aux(self._fun(*args, **self._kwargs), self._has_aux)
        (outputs, self.outputs), (others, self.aux) = flatten(check(result)), flatten(aux)
        return outputs + others

    def stage(self, orders: int, **options: Any) -> Staged:
        return stage(functools.partial(self, **options), self.types, orders, self.variables)

    def aux_in(self, results: Sequence[Tracer]) -> list[Any]:
        """One item, or none if there is no aux."""
        return [self.aux.build(results[self.outputs.size :])] if self._has_aux else []

    def gradients(self, leaves: Sequence[Tracer]) -> Any:
        # A function with no result has not been recorded.
        return self.by_argument(retyped(self.types, leaves or [zeros(each.spec) for each in self.types]))

    def by_argument(self, leaves: Sequence[Any]) -> Any:
        """From something for each variable, the tree or the tuple of them that `argnums` asks for."""
        trees = dict(zip(self._positions, self.structure.build(leaves), strict=True))
        return self._argnums.pick(trees, len(self._args))


def _gradient(name: str, fun: Callable[..., Any], argnums: Any, has_aux: bool, with_value: bool) -> Callable[..., Any]:
    chosen = Argnums.checked(name, argnums)

    @named_after(name, fun)
    def gradient_of(*args: Any, **kwargs: Any) -> Any:
        call = _FlatFunction(name, fun, args, kwargs, chosen, has_aux)
        staged = call.stage(orders=1, check=checked_loss)
        one = literal(1, staged.outputs[0].spec.dtype)
        results = staged.apply(functools.partial(Vjp, variables=len(call.variables)), call.variables, one)
        return arranged(results[0], call.aux_in(results), call.gradients(results[len(staged.outputs) :]), with_value)

    return gradient_of


def arranged(value: Any, aux: Sequence[Any], gradient: Any, with_value: bool) -> Any:
    """The result of `value_and_grad` or of `grad`. `aux` has one item or none."""
    if with_value:
        return (value, *aux) if aux else value, gradient
    return (gradient, *aux) if aux else gradient


def _jacobian(name: str, fun: Callable[..., Any], argnums: Any, has_aux: bool, holomorphic: bool) -> Callable[..., Any]:
    chosen = Argnums.checked(name, argnums)

    @named_after(name, fun)
    def jacobian_of(*args: Any, **kwargs: Any) -> Any:
        call = _FlatFunction(name, fun, args, kwargs, chosen, has_aux)
        blocks, aux = _blocks(call, flag(name, "holomorphic", holomorphic))
        result = call.outputs.build([call.by_argument(row) for row in blocks])
        return (result, call.aux.build(aux)) if has_aux else result

    return jacobian_of


def _blocks(call: _FlatFunction, holomorphic: bool) -> tuple[list[list[Tracer]], list[Tracer]]:
    """For each output, a block for each variable; and the aux. The op is real, so complex values go in as two parts."""
    variables = call.variables
    outputs: list[Tracer] = []  # known once the function has been traced

    def in_parts(*parts: Tracer) -> list[Any]:
        # The derivative of a holomorphic function is that along the real axis.
        given = [_complex(re, x.imag) for x, re in zip(variables, parts, strict=True)] if holomorphic else None
        leaves = call(*retyped(call.types, given or _whole(variables, parts)))
        outputs.extend(map(lift, leaves[: call.outputs.size]))
        _check_outputs(call, outputs, holomorphic)
        return [*_parts(outputs), *leaves[call.outputs.size :]]

    parts = [lift(np.real(x)) for x in variables] if holomorphic else _parts(variables)
    staged = stage(in_parts, [*map(Type.of, parts)], _FORWARD, parts)
    count, width = len(staged.outputs) - call.aux.size, len(parts)
    results = staged.apply(functools.partial(Jacobian, variables=width, differentiated=count), parts)
    # There is a block for each part of each output by each part of each variable. Join the outputs' parts first.
    blocks = results[len(staged.outputs) :]
    columns = [_whole(outputs, blocks[index::width]) for index in range(width)]
    rows = [[column[index] for column in columns] for index in range(len(outputs))]
    return rows if holomorphic else [_whole(variables, row) for row in rows], results[count : len(staged.outputs)]


def _check_outputs(call: _FlatFunction, outputs: Sequence[Tracer], holomorphic: bool) -> None:
    for path, y in zip(call.outputs.paths(), outputs, strict=True):
        if y.dtype not in INEXACT:
            raise misuse(no_gradient(f"{call.name}: the result{path}", y.dtype))
    complex_in, complex_out = ([x.dtype.kind == "c" for x in each] for each in (call.variables, outputs))
    if holomorphic and not all(complex_in + complex_out):
        raise misuse(f"{call.name}: holomorphic is set, but not all the arguments and results are complex")
    if not holomorphic and any(complex_in) and any(complex_out):
        cause = _NO_HESSIAN if call.name == "hessian" else _NO_JACOBIAN
        raise misuse(f"{call.name}: {cause}, or pass the real and imaginary parts as two real arrays")


def _parts(values: Sequence[Any]) -> list[Tracer]:
    return [lift(part) for x in values for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]


def _whole(values: Sequence[Tracer], parts: Sequence[Tracer]) -> list[Tracer]:
    """Undoes `_parts`, for parts like those of the values."""
    rest = iter(parts)
    return [_complex(next(rest), next(rest)) if x.dtype.kind == "c" else next(rest) for x in values]


def _complex(real: Tracer, imag: Any) -> Any:
    dtype = np.result_type(real.dtype, np.float32)
    return step(OPS["complex"](), lift(real, dtype), lift(imag, dtype))


def _has_custom_vjp(staged: Staged) -> bool:
    return any(isinstance(op, CustomVjp) for op in every_op(staged.closure.function))


def _trace_for(name: str) -> Trace:
    if (trace := current_trace()) is None:
        method = name if name not in ("vjp", "jvp") else "function"
        raise untraceable(
            f"gradwire.{name} works only inside a function that a client is tracing, since a server computes it",
            f"use client.{method}",
        )
    return trace
