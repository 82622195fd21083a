"""A check that the user wrote is never dropped, and the loss's own handler gets its error."""

import asyncio
import contextlib
import warnings

import numpy as np
import pytest

import gradwire
from gradwire import checkpoint, cond, grad, jvp, scan, vmap
from gradwire._calls.future import CallFuture
from gradwire.scipy import linalg

LinAlgError = np.linalg.LinAlgError
GOOD, BAD = 0.5, 1.0


def pair(t):
    """Positive definite below 1, singular there, and indefinite above."""
    return (1 - t) * np.eye(2) + t


def cholesky(t):
    return np.linalg.cholesky(pair(t))


def pick(t):
    return (t * np.arange(3.0))[(3 * t).astype(int)]


CHECKS = {
    "cholesky": (cholesky, LinAlgError),
    "inv": (lambda t: np.linalg.inv(pair(t)), LinAlgError),
    "solve": (lambda t: np.linalg.solve(pair(t), np.ones(2)), LinAlgError),
    "cho_factor": (lambda t: linalg.cho_factor(pair(t)), LinAlgError),
    "triangular": (lambda t: linalg.solve_triangular((1 - t) * np.eye(2), np.ones(2)), LinAlgError),
    "index": (pick, IndexError),
    "power": (lambda t: 2 ** (1 - 2 * t).astype(int), ValueError),
}


def unused(check):
    def function(t):
        check(t)
        return t * t

    return function


def handled(check, error=LinAlgError):
    def loss(t):
        try:
            check(t)
        except error:
            return 1e6 * t
        return -t * t

    return loss


def with_jitter(t):
    jitter = 1e-3
    for _ in range(8):
        try:
            return np.sum(np.linalg.cholesky(pair(t) + jitter * np.eye(2)))
        except LinAlgError:
            jitter *= 10
    raise RuntimeError("no jitter was enough")


# Each makes a function of t into another that runs it at t, and reads nothing that it gives.
AROUND = {
    "scan": lambda f: lambda t: scan(lambda carry, x: (f(x), None), t, t * np.array([0.5, 1, 0.5])),
    "vmap": lambda f: lambda t: vmap(f)(t * np.array([0.5, 1])),
    "cond": lambda f: lambda t: cond(t > 0, f, np.sin, t),
    "grad": lambda f: grad(f),
    "jvp": lambda f: lambda t: jvp(f, (t,), (1.0,)),
    "checkpoint": checkpoint,
    "nested": lambda f: grad(lambda t: scan(lambda c, _: (cond(c > 0, f, np.sin, t), None), t, length=2)[0]),
}


@pytest.fixture
def calls(client, monkeypatch):
    """The requests that blocking calls have sent."""
    sent, call = [], client._call
    monkeypatch.setattr(client, "_call", lambda request: sent.append(request) or call(request))
    return sent


@pytest.mark.parametrize("name", CHECKS)
def test_an_unused_check_raises_and_its_handler_gets_the_error(target, name):
    check, error = CHECKS[name]
    with pytest.raises(error, match=r"test_checks\.py"):
        target.client.grad(unused(check))(BAD)
    step = target.client.value_and_grad(handled(check, error))
    assert (step(BAD), step(GOOD)) == ((1e6, 1e6), (-0.25, -1))


@pytest.mark.parametrize("name", AROUND)
@pytest.mark.parametrize("check", ["cholesky", "index"])
def test_no_transform_drops_a_check(client, name, check):
    inner, error = CHECKS[check]
    step = client.grad(handled(AROUND[name](unused(inner)), error))
    assert (step(BAD), step(GOOD)) == (1e6, -1)


def test_a_check_whose_result_is_simplified_away_is_made(client):
    with pytest.raises(LinAlgError):
        client.grad(lambda t: np.sum(cholesky(t) ** 0))(BAD)
    with pytest.raises(LinAlgError):
        client.hessian(lambda t: t + cholesky(gradwire.stop_gradient(t))[0, 0])(BAD)


def test_a_branch_that_is_not_taken_makes_no_check(target):
    def all_checks(t):
        for check, _ in CHECKS.values():
            check(t)
        return pick(t)

    def guarded(t):
        return cond(t < BAD, all_checks, np.negative, t)

    both = target.client.function(lambda t: (grad(guarded)(t[1]), vmap(grad(guarded))(t)))
    alone, together = both(np.array([GOOD, BAD]))
    assert (alone, together.tolist()) == (-1, [1, -1])


def test_a_loop_adds_jitter_until_it_succeeds(client, calls):
    step = client.value_and_grad(with_jitter)
    assert step(GOOD)[0] == pytest.approx(with_jitter(GOOD))
    assert len(calls) == 1
    value, slope = step(1.5)
    assert value == pytest.approx(with_jitter(1.5))
    assert slope == pytest.approx((with_jitter(1.5 + 1e-6) - with_jitter(1.5 - 1e-6)) / 2e-6)
    assert len(calls) == 1 + 4
    with pytest.raises(RuntimeError, match="no jitter"):
        step(1e9)


def test_several_handlers_each_get_their_own_error(client):
    def loss(t):
        total = t
        with contextlib.suppress(IndexError):
            total = total + 10
            total = total + pick(t)
        for shift in 0, 1, 2:
            try:
                total = total + np.linalg.inv(pair(t - shift))[0, 0]
            except IndexError:
                total = total + 100
            except LinAlgError:
                total = total + with_jitter(t) * shift
        return total

    for t in np.array([0.5, 1, 2]):
        assert client.value_and_grad(loss)(t)[0] == pytest.approx(loss(t))


@pytest.mark.parametrize("traced", [True, False])
def test_the_handler_gets_an_error_that_shows_when_python_reads_a_value(client, traced):
    def loss(t, data):
        try:
            factor = cholesky(t if traced else data[0])
        except LinAlgError:
            return 2 * t
        try:
            return 3 * t if factor[0, 0] > 0 else t
        except LinAlgError:
            return 4 * t

    assert [client.grad(loss)(t, np.array([t])) for t in (GOOD, BAD)] == [3, 2]


def test_a_handler_inside_a_transform_works_if_it_has_one_value(client):
    def loss(t):
        shared = vmap(lambda x: x * handled(cholesky)(t))(np.ones(2)).sum()
        return shared + grad(handled(cholesky))(t) + cond(t > 0, handled(cholesky), np.sin, t)

    assert client.value_and_grad(loss)(BAD) == (4e6, 3e6)


@pytest.mark.parametrize("name", ["scan", "vmap"])
def test_a_handler_that_would_serve_many_items_leaves_the_error_to_the_caller(client, name):
    with pytest.raises(LinAlgError) as raised:
        client.grad(unused(AROUND[name](handled(cholesky))))(BAD)
    assert 'invalid="nan"' in raised.value.__notes__[0]


def test_without_retrace_the_caller_gets_the_error(client):
    step = client.grad(handled(cholesky), retrace=False)
    assert step(GOOD) == -1
    with pytest.raises(LinAlgError):
        step(BAD)


def test_a_function_that_does_not_repeat_itself_leaves_the_error_to_the_caller(client):
    shifts = iter([2.0, 0.25])
    with pytest.raises(LinAlgError) as raised:
        client.grad(handled(lambda t: cholesky(t + next(shifts))))(0.0)
    assert "differently" in raised.value.__notes__[0]


def test_a_function_with_no_handler_is_traced_once(client):
    traces = []
    with pytest.raises(LinAlgError):
        client.grad(lambda t: traces.append(t) or cholesky(t)[0, 0])(BAD)
    assert len(traces) == 1


def test_the_number_of_traces_is_bounded(client, calls, monkeypatch):
    monkeypatch.setattr("gradwire._trace.recorder.handlers.MAX_RETRACES", 2)
    with pytest.raises(LinAlgError):
        client.grad(with_jitter)(1.5)
    assert len(calls) == 3


@pytest.mark.parametrize("eigh", [np.linalg.eigh, linalg.eigh])
def test_a_handler_does_not_get_the_error_of_a_derivative(client, eigh):
    def loss(a):
        try:
            return np.sum(eigh(a)[1][:, 0])
        except LinAlgError:
            return a[0, 0]

    with pytest.raises(gradwire.NotDifferentiableError, match="repeated"):
        client.grad(loss)(np.eye(2))


def test_futures_and_tasks_follow_handlers(client):
    step, points = client.function(lambda t: with_jitter(t[0])), np.array([[0.5], [1.5], [1.005]])

    async def gathered():
        return await asyncio.gather(*map(step.aio, points))

    expected = pytest.approx([*map(with_jitter, points[:, 0])])
    assert [future.result() for future in [*map(step.future, points)]] == expected
    assert asyncio.run(gathered()) == expected
    assert isinstance(step.future(np.array([1e9])).exception(), RuntimeError)
    assert step.explain(points[1]).compute_seconds > 0


@pytest.fixture
def held_back(client, monkeypatch):
    """The first call that is submitted ends only when the function that this gives is called."""
    submit, first = client._submit, []

    def delayed(request):
        monkeypatch.setattr(client, "_submit", submit)
        first.extend([CallFuture(request, b"", 0, client._timeouts, lambda _: None), submit(request)])
        return first[0]

    def release():
        if not first[0].ended:
            first[0].set_result(first[1].exception() or first[1].result())
        return first[0]

    monkeypatch.setattr(client, "_submit", delayed)
    return release


def test_a_future_is_traced_again_on_the_arguments_that_it_was_given(client, held_back):
    t, penalty = np.array([BAD]), np.array([7.0])
    future = client.grad(lambda t, penalty: handled(cholesky)(t[0]) * penalty[0]).future(t, penalty)
    t[0] = penalty[0] = 0
    held_back()
    assert future.result() == 7e6


def test_a_future_is_not_traced_again_on_state_that_has_changed(client, held_back):
    def loss(t):
        try:
            return cholesky(t)[0, 0]
        except LinAlgError:
            return penalty * t

    penalty = 1.0
    future = client.grad(loss).future(BAD)
    penalty = 2.0
    held_back()
    assert "penalty has changed" in future.exception().__notes__[0]


def test_cancelling_the_future_cancels_the_call_behind_it(client, held_back):
    assert client.grad(handled(cholesky)).future(BAD).cancel()
    assert held_back().cancelled()


@pytest.mark.parametrize("retrace", [True, False])
def test_a_task_that_is_cancelled_before_its_first_step_cancels_its_call(client, held_back, retrace):
    async def cancel_at_once():
        task = asyncio.create_task(client.grad(handled(cholesky), retrace=retrace).aio(GOOD))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel_at_once())
    assert held_back().cancelled()


def test_a_function_that_returns_nothing_still_makes_its_checks(local):
    def validate(t):
        cholesky(t)

    for around in AROUND["vmap"](validate), checkpoint(validate), lambda t: cond(t > 0, validate, lambda _: None, t):
        assert local.grad(unused(around))(GOOD) == 1
        with pytest.raises(LinAlgError):
            local.grad(unused(around))(BAD)


def test_state_that_a_second_trace_changes_again_is_reported(local):
    batches = iter(np.eye(2))

    def loss(t):
        try:
            np.linalg.cholesky(-t * np.eye(2))
        except np.linalg.LinAlgError:
            return t * next(batches)[0]
        return t * next(batches)[1]

    with pytest.warns(RuntimeWarning, match="traced again for its handler, so it has changed `batches`"):
        local.grad(loss)(1.0)


def test_state_that_only_the_handler_changes_is_not_reported(local):
    failures = []

    def loss(t):
        with contextlib.suppress(np.linalg.LinAlgError):
            return np.linalg.cholesky(-t * np.eye(2)).sum()
        failures.append("indefinite")
        return 3 * t

    with warnings.catch_warnings(action="error"):
        assert (local.grad(loss)(1.0), failures) == (3, ["indefinite"])
