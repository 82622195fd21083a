"""How a stand-in passes the user's tests of type, such as `isinstance(x, np.ndarray)`, as the real thing would.

Those tests read `__class__`, which a stand-in answers by who is asking. An array library must see the stand-in:
it would otherwise skip its call of `np.asarray`, and hand the stand-in to compiled code. So must gradwire itself.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from gradwire._trace.bytecode.running import may_look_up
from gradwire._trace.user_code.places import LIBRARIES, package_of
from gradwire._trace.user_code.rejections import watch_call

_SEE_THE_STAND_IN = {*LIBRARIES, "jax", "torch", "paddle", "dask", "distributed", "matplotlib", "json", "copy"}
# A test through one of these modules, or through one of these functions of a library, is its caller's.
# They test as a library's other functions do, so only their names tell them apart.
_GO_BETWEENS = "abc", "typing"
_TYPE_TESTS = "isscalar", "issparse", "isspmatrix", "is_number"
_NO_ITEMS = "a scalar has no len(), and is not iterable"


def disguised_as(real_class: Callable[[Any], type], also_for: str = "") -> Any:
    """The `__class__` of a stand-in. `real_class` gives the class of what an instance stands for.

    `also_for` names a library that can work with the stand-in as it would with the real thing.
    """

    def seen_class(self: Any) -> type:
        asker = sys._getframe(1)
        if (package := package_of(asker)) == "gradwire":
            return type(self)
        if package == "abc" and asker.f_locals["cls"].__module__ == "collections.abc":
            return real_class(self)  # whether it can be iterated, say, has one answer for all
        while asker.f_back and _is_go_between(package, asker):
            asker = asker.f_back
            package = package_of(asker)
        watch_call(asker)
        return type(self) if package in _SEE_THE_STAND_IN and package != also_for else real_class(self)

    return property(seen_class)


class HidesItsMethods(type):
    """For a stand-in of several classes. `Iterable` and its kind would find the methods of all through `__mro__`."""

    __mro__ = (type("Bare", (), {"__hash__": None}), object)  # type: ignore[misc]


class ArrayMethod:
    """A method that only arrays have, so that `hasattr(x, "__len__")` and `np.iterable` tell them from scalars."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, x: Any, owner: type | None = None) -> Any:
        if x is None or x._array:
            return self._method.__get__(x, owner)
        # Only code that asks by name may get an AttributeError. After one, `iter` would go on to try x[0].
        if may_look_up(sys._getframe(1), self._method.__name__):
            raise _ScalarError(_NO_ITEMS)
        return _refuse_scalar


class _ScalarError(TypeError, AttributeError):
    """`hasattr` needs the second, and a call of `len` beside it the first."""


def _refuse_scalar() -> None:
    raise TypeError(_NO_ITEMS)


def _is_go_between(package: str, frame: FrameType) -> bool:
    return package in _GO_BETWEENS or (package in LIBRARIES and frame.f_code.co_name.startswith(_TYPE_TESTS))
