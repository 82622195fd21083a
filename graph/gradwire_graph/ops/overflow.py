"""The check that an integer which stands for one of Python's has not wrapped around."""

from gradwire_graph.checks import check_dtype, check_shape
from gradwire_graph.graph import Node, Stackwise
from gradwire_graph.ops.factorisations import Checked
from gradwire_proto.dtypes import EXACT, FLOAT64, INT32
from gradwire_proto.spec import Spec


class NoOverflow(Stackwise):
    """(x, estimate): x itself. The estimate is the same arithmetic in float64, and the call fails if they disagree."""

    name, arity = "no_overflow", 2

    def infer(self, x: Spec, estimate: Spec) -> Spec:
        check_dtype("x", x, EXACT[1:])
        check_dtype("the estimate", estimate, (FLOAT64,))
        check_shape("the estimate", estimate, x.shape, "like x")
        return x

    def body(self, x: Node, estimate: Node) -> Node:
        # Wrapping around moves x by a multiple of its dtype's range, and rounding by far less than a quarter of that.
        has_wrapped = abs(estimate - x.astype(FLOAT64)) > 2.0 ** (8 * x.dtype.itemsize - 2)
        return Checked("wrapped")(x, has_wrapped.reduce("max", *range(len(x.shape))).astype(INT32))
