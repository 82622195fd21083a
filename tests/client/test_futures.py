"""A call does all that a `concurrent.futures.Future` does, though it keeps its own state."""

import asyncio
import concurrent.futures as futures
import threading

import numpy as np
import pytest

from gradwire._calls.future import CallFuture, Timeouts, settle
from gradwire._calls.request import build_request


def pending():
    request = build_request("inverse_grad", {"out": np.eye(1), "out_grad": np.eye(1)})
    return CallFuture(request, b"", 0, Timeouts(1, 1), lambda call: None)


def soon(action, *arguments):
    threading.Timer(0.02, action, arguments).start()


def observed(future):
    def outcome(method):
        try:
            return repr(method(timeout=0))
        except (Exception, futures.CancelledError) as error:
            return f"raises {error!r}"

    return future.done(), future.cancelled(), future.running(), outcome(future.result), outcome(future.exception)


@pytest.mark.parametrize(
    "end",
    [
        lambda future: None,
        lambda future: future.set_result(None),
        lambda future: future.set_result(3),
        lambda future: future.set_exception(KeyError("x")),
        lambda future: future.cancel(),
        lambda future: (future.cancel(), future.cancel()),
        lambda future: (future.set_result(3), future.cancel()),
    ],
)
def test_each_ending_looks_as_a_plain_futures_does(end):
    def story(future):
        seen = []
        future.add_done_callback(lambda done: seen.append(observed(done)))
        seen += end(future), observed(future)
        future.add_done_callback(lambda done: seen.append("late"))
        return seen

    assert story(pending()) == story(futures.Future())


def test_the_first_ending_stands():
    call = pending()
    settle([(call, 1), (call, KeyError())])
    with pytest.raises(futures.InvalidStateError):
        call.set_result(2)
    assert call.result() == 1


def test_waiting_threads_wake_however_it_ends():
    done, failed, cancelled, never = (pending() for _ in range(4))
    with futures.ThreadPoolExecutor(6) as threads:
        waits = [threads.submit(call.exception) for call in (done, failed, cancelled) * 2]
        soon(settle, [(done, 1), (failed, error := KeyError())])
        assert futures.wait([done, failed, never], 30, futures.FIRST_EXCEPTION).not_done == {never}
        soon(cancelled.cancel)
        assert list(futures.as_completed([cancelled], 30)) == [cancelled]
    assert [wait.result() for wait in waits[:2] + waits[3:5]] == [None, error] * 2
    assert all(isinstance(wait.exception(), futures.CancelledError) for wait in waits[2::3])
    for timeout in 0.01, -1:
        with pytest.raises(TimeoutError):
            never.result(timeout)
    assert not never._waiters


def test_a_task_awaits_it_directly_or_wrapped():
    async def main():
        early, late, wrapped, dropped = (pending() for _ in range(4))
        early.set_result(0)
        task = asyncio.create_task(dropped.awaited())
        soon(settle, [(late, 1), (wrapped, 2)])
        assert await asyncio.gather(early.awaited(), late.awaited(), asyncio.wrap_future(wrapped)) == [0, 1, 2]
        task.cancel()
        await asyncio.wait([task])
        assert dropped.cancelled()

    asyncio.run(main())
