"""Paddle's private API."""

from paddle.base import core

# Sets the hook by which `to_static` translates each Python function as it is called, and returns the hook that was set.
# It has no wrapper, since the hook would translate that too.
set_translator = core.set_eval_frame
