"""Keeps SciPy's solvers away from values that carry a gradient.

Some of them, such as `newton` and `golden`, are plain Python and would trace. But they stop once the answer is right,
which says nothing of its derivative: from a lucky start there is no iteration at all, and the derivative would be zero.
A solver compares values as any other code does, so only its frame shows that it is running.
"""

from types import FrameType

from gradwire._trace.recorder.trace import Trace
from gradwire._trace.recorder.values import in_order
from gradwire._trace.user_code.places import frames_in_trace, module_of, untraceable
from gradwire_graph.graph import Node
from gradwire_proto.dtypes import INEXACT
from gradwire_proto.errors import GradwireError

_NOT_ITERATIVE = {"fixed_quad"}
_ADVICE = {
    "scipy.optimize": "solve outside the loss, pass the answer in, and take two steps of Newton's method from it",
    "scipy.sparse.linalg": "use np.linalg on a dense matrix, or write a fixed number of steps with gradwire.scan",
    "scipy.integrate": "use np.trapezoid on a fixed grid, or write a fixed number of steps with gradwire.scan",
    "scipy.differentiate": "use gradwire.grad or gradwire.jacobian",
}
_MODULES = tuple(_ADVICE)


def check_not_steering(trace: Trace, node: Node) -> None:
    """Python is about to read this node's value."""
    if (solver := running_solver()) and any(map(trace.carries_gradient, _floats_behind(node))):
        raise no_derivative(solver)


def running_solver() -> FrameType | None:
    """The outermost one that the traced function has called. An optimiser that calls the client does not count."""
    inside = [frame for frame in frames_in_trace() if module_of(frame).startswith(_MODULES)]
    return next((frame for frame in reversed(inside) if frame.f_code.co_name not in _NOT_ITERATIVE), None)


def no_derivative(solver: FrameType) -> GradwireError:
    module = next(each for each in _MODULES if module_of(solver).startswith(each))
    what = f"{solver.f_code.co_name} of {module} depends on a value that carries a gradient, and has no derivative"
    return untraceable(what, _ADVICE[module])


def _floats_behind(node: Node) -> set[Node]:
    """The floating values that a comparison, or the like, was made from."""
    behind = in_order(node, lambda each: () if each.dtype in INEXACT else each.inputs)
    return {each for each in behind if each.dtype in INEXACT}
