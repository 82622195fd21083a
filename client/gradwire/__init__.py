"""The gradwire client: gradients from a server, as NumPy arrays.

    with gradwire.Client("localhost:50051") as client:
        dx = client.inverse_grad(out, out_grad)

Only the names in `__all__` are public.
"""

# Importing these tells tracers how to take part in NumPy's and SciPy's functions.
import gradwire.numpy
import gradwire.scipy._ufuncs  # noqa: F401
from gradwire import functions, random
from gradwire._calls.explain import Explanation
from gradwire._calls.notices import EvictionWarning, NonFiniteGradientWarning
from gradwire._client import Client
from gradwire._held.array import Held
from gradwire._held.reading import ResultUnavailableError
from gradwire._trace.transforms.control import checkpoint, cond, stop_gradient
from gradwire._trace.transforms.custom import custom_vjp
from gradwire._trace.transforms.derivatives import grad, hessian, jacobian, jvp, value_and_grad, vjp
from gradwire._trace.transforms.mapping import vmap
from gradwire._trace.transforms.scan import scan
from gradwire._trace.user_code.places import UntraceableError
from gradwire._transport.description import Description
from gradwire._transport.settings import TLS
from gradwire_proto import __version__
from gradwire_proto.errors import (
    AuthenticationError,
    DeadlineExceededError,
    ErrstateError,
    GradwireError,
    InternalError,
    InvalidArgumentError,
    NotDifferentiableError,
    OutOfRangeError,
    TooLargeError,
    UnavailableError,
    UnsupportedError,
)
from gradwire_proto.spec import Spec

__all__ = [
    "TLS",
    "AuthenticationError",
    "Client",
    "DeadlineExceededError",
    "Description",
    "ErrstateError",
    "EvictionWarning",
    "Explanation",
    "GradwireError",
    "Held",
    "InternalError",
    "InvalidArgumentError",
    "NonFiniteGradientWarning",
    "NotDifferentiableError",
    "OutOfRangeError",
    "ResultUnavailableError",
    "Spec",
    "TooLargeError",
    "UnavailableError",
    "UnsupportedError",
    "UntraceableError",
    "__version__",
    "checkpoint",
    "cond",
    "custom_vjp",
    "functions",
    "grad",
    "hessian",
    "jacobian",
    "jvp",
    "random",
    "scan",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
]

# Tracebacks and pickles then use the public names, which leaves the private modules free to move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
