"""The check that stands for `np.errstate(over="raise")` and the like."""

from gradwire_graph.checks import check_dtype
from gradwire_graph.graph import Node, Stackwise
from gradwire_graph.ops.factorisations import FLOATING_POINT_FAULTS, Checked
from gradwire_proto.dtypes import BOOL, INT32
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec


class Errstate(Stackwise):
    """A mask itself. The call fails with this kind of floating-point error if any of it is true."""

    name = "errstate"
    kind: str

    def infer(self, mask: Spec) -> Spec:
        check_dtype("the mask", mask, (BOOL,))
        if self.kind not in FLOATING_POINT_FAULTS:
            raise InvalidArgumentError(f"kind is {self.kind!r}; expected one of {list(FLOATING_POINT_FAULTS)}")
        return mask

    def body(self, mask: Node) -> Node:
        return Checked(self.kind)(mask, mask.reduce("max", *range(len(mask.shape))).astype(INT32))
