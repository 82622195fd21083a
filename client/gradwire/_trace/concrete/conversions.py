"""From a traced array to a plain one or a Python number, and the errors for when that would lose a gradient."""

import linecache
import sys
import weakref
from types import ModuleType
from typing import Any

import numpy as np

from gradwire._internals import scipy as scipy_internals
from gradwire._trace.arrays.labels import USE_TO_NUMPY
from gradwire._trace.arrays.tracer import Tracer, has_tracer, lift, located_trace
from gradwire._trace.arrays.views import storage_of
from gradwire._trace.bytecode.running import is_storing
from gradwire._trace.concrete.fixed_ties import warn_of_fixed_ties
from gradwire._trace.concrete.solvers import check_not_steering, no_derivative, running_solver
from gradwire._trace.recorder.sizes import check_fits
from gradwire._trace.user_code.places import module_of, outermost_library_frame, untraceable, user_frame
from gradwire._trace.user_code.rejections import watch_call
from gradwire_graph.graph import Input
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import GradwireError

MAKE_IT_TRACED = "make that array with `import gradwire.numpy as np`, or with like=x"
# What stands in for each module of SciPy.
_MIRRORS = {"fft": "np.fft", scipy_internals.DECORATORS: "gradwire.scipy"}
_MIRRORS |= {name: f"gradwire.scipy.{name}" for name in ("linalg", "spatial", "special", "stats")}


def concrete(x: Any) -> Array:
    """Its values, read-only. The caller must make only such use of them as has a derivative of zero."""
    if not has_tracer(x):
        return np.asarray(x)
    trace, node = located_trace(), lift(x)._node
    check_not_steering(trace, node)
    if not isinstance(node.op, Input):
        check_fits("the values that Python needs", node.spec.size)  # a mask, too, becomes indices
    values = trace.value_of(node)
    warn_of_fixed_ties(trace, node)
    return values


def carries_gradient(x: Any) -> bool:
    if isinstance(x, list | tuple | dict):
        return any(map(carries_gradient, x.values() if isinstance(x, dict) else x))
    return has_tracer(x) and located_trace().carries_gradient(lift(x)._node)


def exported(x: Tracer) -> Array:
    """A read-only array that stands for a view of x, so x may not be edited while it exists."""
    values = concrete(x)
    array = np.asarray(_Lent(values))  # its own views keep it alive, as they would not a plain view
    storage_of(x).exports.append(weakref.ref(array))
    return array


class _Lent:
    def __init__(self, array: Array) -> None:
        self._array, self.__array_interface__ = array, array.__array_interface__


def to_array(x: Tracer, dtype: Any = None, copy: bool | None = None) -> Array:
    if scipy_internals.is_sparse_product(outermost_library_frame()):
        return np.array(None)  # SciPy then leaves the product to the tracer's reflected method
    if carries_gradient(x):
        raise _lost_gradient("a plain array")
    watch_call(sys._getframe(1), has_values=True)
    array = concrete(x).copy() if copy else exported(x)
    return array if dtype is None else array.astype(dtype, copy=False)


def to_plain(x: Tracer) -> Array:
    """For Python's numbers and lists."""
    if carries_gradient(x):
        raise _lost_gradient("a Python number")
    return concrete(x)


def _lost_gradient(what: str) -> GradwireError:
    """NumPy does not say why it wants the values, so the advice is chosen by the call in progress."""
    if (solver := running_solver()) and module_of(outermost_library_frame()).startswith("scipy"):
        return no_derivative(solver)
    library, user = outermost_library_frame(), user_frame()
    module, name = module_of(library).split("."), library.f_code.co_name
    if module[0] == "scipy" and module[1] in _MIRRORS:
        return untraceable(
            "this function of SciPy makes plain arrays, which would lose the gradient",
            f"use {_MIRRORS[module[1]]} in its place, whose functions docs/functions.md lists",
        )
    if module[0] in ("pandas", "xarray"):
        advice = (
            USE_TO_NUMPY if module[0] == "pandas" else "use the DataArray's .data, or pass the data through to_numpy()"
        )
        return untraceable(f"{module[0]} makes a plain array here, which would lose the gradient", advice)
    if module[0] != "gradwire" and name != "dot":
        library_name = ".".join(part for part in module[:2] if not part.startswith("_"))
        return untraceable(
            f"{library.f_code.co_qualname} of {library_name} makes a plain array, which would lose the gradient",
            "write it with the functions in docs/functions.md",
        )
    if is_storing(user):
        return untraceable("a value that carries a gradient cannot be stored in a plain array", MAKE_IT_TRACED)
    if what == "a Python number":
        advice = (
            "keep it an array, with np.exp for math.exp and the like, or return it as aux if it is only to be logged"
        )
    elif ".dot(" in linecache.getline(user.f_code.co_filename, user.f_lineno):
        advice = "write a @ b for a.dot(b)"
    elif sys.modules["gradwire.numpy"] in [each for each in user.f_globals.values() if type(each) is ModuleType]:
        advice = "use a function that docs/functions.md lists, such as x.astype in place of a call of np.float64"
    else:
        advice = "with `import gradwire.numpy as np`, np.array and np.asarray give traced arrays"
    return untraceable(f"a value that carries a gradient cannot become {what}", advice)
