"""What SciPy's frames are called."""

from types import FrameType

# The subpackage that has the decorators of SciPy's functions, whichever subpackage those are in.
DECORATORS = "_lib"
_PRODUCTS = "__matmul__", "__mul__", "dot"


def is_sparse_product(frame: FrameType) -> bool:
    """A sparse matrix asks for a plain array before it lets its other operand try, and only its frame shows that."""
    module, name = frame.f_globals["__name__"], frame.f_code.co_name
    # COO has a `dot` of its own, which gives the other operand no turn.
    return module.startswith("scipy.sparse") and name in _PRODUCTS and (module, name) != ("scipy.sparse._coo", "dot")
