"""Lets other threads have the GIL during a run of many short steps.

Each step lets go of the GIL, but takes it back before a waiting thread has woken up. That thread then starts its
wait again, so Python never forces a switch. The event loop, and all other clients, would wait for up to half a second.
"""

import time
from collections.abc import Callable

# A pause takes about 60 µs, so this many seconds between them cost a run up to 3% of its time.
_INTERVAL = 0.002
# With fewer steps than this in an interval, they are long enough for a thread to wake up in.
_MANY_STEPS = 16


def with_pauses(check: Callable[[], None]) -> Callable[[], None]:
    """`check`, which is called before each step, with a pause now and then."""
    steps, due = 0, time.monotonic() + _INTERVAL

    def check_and_pause() -> None:
        nonlocal steps, due
        check()
        steps += 1
        if time.monotonic() > due:
            if steps >= _MANY_STEPS:
                time.sleep(1e-6)
            steps, due = 0, time.monotonic() + _INTERVAL

    return check_and_pause
