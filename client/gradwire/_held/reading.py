"""A held result as the caller sees it, and what reading one gives if no server can supply it."""

from collections.abc import Callable, Collection, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np

from gradwire._held.array import Held, for_child
from gradwire._held.results import Handle, Origin, Owner, Result
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import GradwireError, UnavailableError


class ResultUnavailableError(UnavailableError):
    """A held result cannot be had from any server.

    `step` is the step of the last snapshot before it, or 0. `snapshot` is what you tried to read, as it was at that
    step. It is None unless the same function gave just one saved version of it.
    """

    step = 0
    snapshot: Any = None
    _cause = ""


class HeldResult(Held):
    """Its values are fetched when they are first read. It has a handle in place of a held array's copy and key."""

    def __init__(self, handle: Handle) -> None:
        self._handle: Handle | None = handle
        self.shape, self.dtype = handle.result.spec.shape, handle.result.spec.dtype

    def close(self) -> None:
        if self._handle is not None:
            client, self._handle = self._handle.result.origin.maker.client, None
            client._release_results()

    def __copy__(self) -> Self:
        return type(self)(self._open_handle())

    def __deepcopy__(self, _: object) -> Self:
        return self.__copy__()

    @property
    def _is_only_on_server(self) -> bool:
        return not self._open_handle().result.is_saved

    def _is_closed(self) -> bool:
        return self._handle is None

    def _open_handle(self) -> Handle:
        if self._handle is None:
            raise self._closed_error()
        return self._handle

    def _array(self) -> Array:
        handle = self._open_handle()
        values: Array = read(handle.result.origin.maker.client, [handle], lambda arrays: arrays[0])
        return values


def read(client: Owner, handles: Sequence[Handle], build: Callable[[list[Array]], Any]) -> Any:
    """What `build` makes of the results' values."""
    results = [handle.result for handle in handles]
    try:
        if not all(result.is_saved for result in results):
            client._save(handles)
    except GradwireError as error:
        if any(result.values is None for result in results):
            cause = error._cause if isinstance(error, ResultUnavailableError) else str(error)
            raise unavailable(results, cause, build) from error
    return build([result.values for result in results if result.values is not None])


def unavailable(
    results: Sequence[Result], cause: str, build: Callable[[list[Array]], Any] | None = None
) -> ResultUnavailableError:
    """With `build`, the error has an earlier version of the results too, if there is one."""
    groups: dict[Origin, list[Result]] = {}
    for result in results:
        groups.setdefault(result.origin, []).append(result)
    lost = [origin for origin, group in groups.items() if any(result.values is None for result in group)]
    latest = max(lost or groups, key=lambda origin: origin.step)
    saved = {origin: _saved_behind(groups[origin]) for origin in {*lost, latest}}
    versions = {origin: _earlier_version(groups[origin], saved[origin]) for origin in lost}

    step, snapshot = max([origin.step for origin in saved[latest]], default=0), None
    remedy = f"The last snapshot before it is from step {step}" if step else "Only step 0, the first state, can be had"
    if build and versions and all(versions.values()):
        earlier = [versions.get(each.origin, {}).get(each.position, each) for each in results]
        step = versions[latest][groups[latest][0].position].origin.step
        snapshot = build([np.array(each.values) for each in earlier])
        remedy = f"It can be had from step {step}, as this error's `snapshot`"
    error = ResultUnavailableError(f"the held result of step {latest.step} cannot be had. {remedy}. ({cause})")
    error.step, error.snapshot, error._cause = step, snapshot, cause
    return error


def _saved_behind(results: Collection[Result]) -> dict[Origin, dict[int, Result]]:
    """The results with values from which a replay of these would start, by their calls and positions."""
    saved: dict[Origin, dict[int, Result]] = {}
    pending, seen = list(results), set[Origin]()
    while pending:
        if (recipe := (result := pending.pop()).recipe) is None or result.origin in seen:
            continue
        seen.add(result.origin)
        for each in [each for group in recipe.reads.values() for each in group.values()]:
            if each.values is None:
                pending.append(each)
            else:
                saved.setdefault(each.origin, {})[each.position] = each
    return saved


def _earlier_version(results: Sequence[Result], saved: dict[Origin, dict[int, Result]]) -> dict[int, Result]:
    """The same results of a like call. If there are two such calls, either could belong to another job."""
    versions = [
        version
        for origin, version in saved.items()
        if origin.is_like(results[0].origin)
        and all(each.position in version and version[each.position].spec == each.spec for each in results)
    ]
    return versions[0] if len(versions) == 1 else {}


def _for_child(held: HeldResult) -> tuple[Any, ...]:
    held._array()
    return for_child(held._open_handle().as_held_array())


ForkingPickler.register(HeldResult, _for_child)
