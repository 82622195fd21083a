"""Paddle's forward passes, with gradients from a gradwire server. For dynamic mode.

ops = gradwire.paddle.Ops(client)
ops.inv(w).sum().backward()
"""

from gradwire._adapters.extras import require

require("paddle")

from gradwire.paddle._ops import Ops
from gradwire.paddle._wrap import wrap

__all__ = ["Ops", "wrap"]
