"""How compiled code sees the values outside a wrapped function as they are on each run."""

from collections.abc import Callable

from gradwire._adapters.program import RemoteProgram
from gradwire._adapters.source import UNDER_JIT, Source
from gradwire_proto.errors import InvalidArgumentError


class Renewal:
    """Called, it gives the present form of a program that `derive` makes from the function's.

    A program that `stands_alone` brings a value together with its gradients, so the function may draw random numbers
    for it. Any other must agree with the programs that run before and after it.
    """

    def __init__(
        self,
        original: RemoteProgram,
        derive: Callable[[RemoteProgram], RemoteProgram] = lambda program: program,
        *,
        stands_alone: bool = False,
    ) -> None:
        assert original.source
        self._source: Source[RemoteProgram] = original.source
        self._original, self._derive, self._stands_alone = original, derive, stands_alone
        self._latest: tuple[RemoteProgram, RemoteProgram] | None = None  # the function's, and the one derived from that

    def __call__(self) -> RemoteProgram:
        traced = self._source.trace() if self._stands_alone else self._source.steady(UNDER_JIT)
        if (latest := self._latest) is None or latest[0] is not traced:
            if traced.results != self._original.results:
                raise InvalidArgumentError(
                    "wrap: a value from outside the function has changed the shapes or dtypes of its results since "
                    "JAX compiled it; pass that value as a static argument of jax.jit"
                )
            latest = self._latest = traced, self._derive(traced)
        return latest[1]

    def check(self) -> None:
        """While JAX compiles, since it would hide an error that came when the code runs behind one of its own."""
        if not self._stands_alone:
            self._source.steady(UNDER_JIT)

    def then(self, derive: Callable[[RemoteProgram], RemoteProgram]) -> "Renewal":
        return Renewal(self._original, lambda traced: derive(self._derive(traced)), stands_alone=self._stands_alone)

    def among_others(self) -> "Renewal":
        return Renewal(self._original, self._derive)
