"""The gradient calls as the server runs them: stacks of items, which a kernel or the op's formula computes."""

from gradwire_server.ops.formulas import can_fail, explain, formula
from gradwire_server.ops.items import layout_of
from gradwire_server.ops.kernel_call import KernelCall, as_items, signature_of

__all__ = ["KernelCall", "as_items", "can_fail", "explain", "formula", "layout_of", "signature_of"]
