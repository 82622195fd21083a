"""Hands an error that only values show to the function's own `except`.

A trace takes the path on which every check passes. If the server says that one failed, and Python had a handler around
it, the function is traced again. This time that check raises its error, and the trace follows the handler.

Some errors are only *offered*: Python raises one for `1 / 0.0`, where a graph gives inf. If no handler takes such an
error, the call goes on without it, as it would have if there had been no `try` or `with` at all.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from gradwire._trace.bytecode.running import is_in_try_or_with
from gradwire._trace.recorder.prefixes import Prefix
from gradwire._trace.recorder.scopes import Scope
from gradwire._trace.user_code.places import SourcePlace, frames_in_trace, package_of
from gradwire_graph.graph import Op
from gradwire_proto.errors import GradwireError

# Each takes a trace and a call. Doubling a jitter from 1e-15 up to 1 takes 50.
MAX_RETRACES = 100

# NumPy raises an error for these only if they do not converge. Their other faults, as of a derivative, are ours.
_DECOMPOSITIONS = "eigh", "eigh_by_driver", "svd", "residuals"

_TOO_MANY = f"The function has been traced {MAX_RETRACES} more times for its handlers, which is the limit."
_NOT_REPEATED = (
    "The function's handler did not get this error, since the steps or numbers before it came out differently when the "
    "function was traced again. Draw random numbers and take batches outside the function, and keep a value that a "
    "handler changes, such as a jitter, in a local variable."
)
_FOR_MANY_ITEMS = (
    "The function's handler cannot take this error, since it is traced once for all items of a vmap or turns of a "
    'scan. Use invalid="nan", and test the result with np.isnan.'
)

_Result = TypeVar("_Result")

_current: contextvars.ContextVar["Handlers | None"] = contextvars.ContextVar("handlers", default=None)
current_handlers = _current.get


class _Site(NamedTuple):
    """A check that has a handler around it."""

    number: int  # among those of its trace
    place: SourcePlace  # an object that no other step has, so the step that an error names leads back here
    op: Op
    prefix: Prefix
    offered: Exception | None  # what to raise in place of the server's error


class _Failure(NamedTuple):
    site: _Site
    kind: type[Exception]
    message: str


class _Abandoned(BaseException):
    """Ends a trace that is of no more use. It is no Exception, so that most handlers let it pass."""


class StateWatcher(Protocol):
    """Warns if the further traces have changed Python's state more often than one local run would."""

    def trace_starts(self) -> None: ...
    def first_check_comes(self, place: SourcePlace) -> None: ...
    def trace_ends(self) -> None: ...
    def warn(self) -> None: ...


class Handlers:
    """For one call of a function, through all the traces that it takes."""

    def __init__(self, watcher: StateWatcher) -> None:
        self._watcher = watcher
        self._failures: dict[int, _Failure] = {}  # by the site's number; the last is the newest
        self._retraces = 0
        self._sites: list[_Site] = []  # of the latest trace
        self._must_leave: Scope | None = None  # a loop's body, which the error that was just raised must get out of
        self._is_abandoned = False
        self._refusal: Exception | None = None
        self._raised: Exception | None = None  # by the last check that failed
        self._was_offered = False
        self.wants_offers = True

    @property
    def has_sites(self) -> bool:
        return bool(self._sites)

    def traced(self, trace: Callable[[], _Result]) -> _Result:
        """What `trace` gives, with each failure so far raised at its check."""
        token = _current.set(self)
        try:
            while True:
                self._sites, self._must_leave, self._is_abandoned = [], None, False
                self._watcher.trace_starts()
                try:
                    result = trace()
                    if self._failures and len(self._sites) <= max(self._failures) and not self._is_abandoned:
                        self._refuse(_NOT_REPEATED)
                except (Exception, _Abandoned) as error:
                    if self.has_raised(error) and self._was_offered:
                        self._failures, self.wants_offers, self._is_abandoned = {}, False, True
                    if not self._is_abandoned:  # or else a bare `except` may have led to this error
                        raise
                if self._refusal:
                    raise self._refusal
                self._watcher.trace_ends()
                if not self._is_abandoned:
                    self._watcher.warn()
                    return result
        finally:
            self._raised = None  # its traceback would make a cycle with this frame
            _current.reset(token)

    def take(self, error: BaseException | None, places: Sequence[object]) -> bool:
        """Whether a handler may want this error of the latest trace, whose steps have these places."""
        if not isinstance(error, GradwireError) or not 0 < error._step <= len(places):
            return False
        site = next((each for each in self._sites if each.place is places[error._step - 1]), None)
        if site is None or (site.op.name in _DECOMPOSITIONS and error._fault != "not converged"):
            return False
        if self._retraces == MAX_RETRACES:
            error.add_note(_TOO_MANY)
            return False
        self._retraces += 1
        self._failures = {number: each for number, each in self._failures.items() if number < site.number}
        if site.offered:
            self._failures[site.number] = _Failure(site, type(site.offered), f"{site.offered}\n  {site.place}")
        else:
            # Handlers often look for NumPy's own words.
            message = f"{error}\n  Singular matrix" if error._fault == "singular" else str(error)
            self._failures[site.number] = _Failure(site, type(error), message)
        return True

    def interrupt(self, error: GradwireError, places: Sequence[object]) -> None:
        """For an error that shows when Python asks for a value, which may be long after its check."""
        if not self._is_abandoned and self.take(error, places):
            self._is_abandoned = True
            raise _Abandoned

    def check(
        self, op: Op, place: SourcePlace, prefix: Prefix, offered: Exception | None, loop: Callable[[], Scope | None]
    ) -> None:
        """Notes a check, and raises its error if it is known to fail. `loop` gives the loop that it splits."""
        if not self._sites:
            self._watcher.first_check_comes(place)
        self._sites.append(site := _Site(len(self._sites), place, op, prefix, offered))
        if self._is_abandoned or (failure := self._failures.get(site.number)) is None:
            return
        # The newest failure comes last, so its prefix holds those of the others.
        if site.number == max(self._failures) and not (op == failure.site.op and prefix.repeats(failure.site.prefix)):
            self._refuse(_NOT_REPEATED)
        self._must_leave = self._must_leave or loop()
        self._raised, self._was_offered = failure.kind(failure.message), bool(offered)
        raise self._raised

    def has_raised(self, error: BaseException) -> bool:
        return error is self._raised

    @contextlib.contextmanager
    def watching(self, scope: Scope) -> Iterator[None]:
        """A handler inside a loop's body would take the path of the item that failed for every item."""
        try:
            yield
        except Exception:
            if self._must_leave is scope:
                self._must_leave = None
            raise
        if self._must_leave is scope:
            self._refuse(_FOR_MANY_ITEMS)

    def refusal(self, why: str) -> Exception:
        """The newest failure, for the caller."""
        failure = self._failures[max(self._failures)]
        error = failure.kind(failure.message)
        error.add_note(why)
        return error

    def _refuse(self, why: str) -> None:
        self._refusal, self._is_abandoned = self._refusal or self.refusal(why), True
        raise _Abandoned


def has_handler() -> bool:
    """Whether a `try` or a `with` is open in the traced function, or in any that it is calling."""
    return any(is_in_try_or_with(frame) for frame in frames_in_trace() if package_of(frame) != "gradwire")
