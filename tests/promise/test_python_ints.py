"""A Python int that a transform carries is an int64 on the server. It is exact, or the call fails at its line."""

import math

import numpy as np
import pytest

import gradwire
from gradwire import cond, scan


def series(x, terms, one=1):
    def add_term(carry, _):
        total, power, factorial, k = carry
        return (total + power / factorial, power * x, factorial * k, k + 1), None

    return scan(add_term, (0.0, 1.0, one, 1), length=terms)[0][0]


def test_a_factorial_that_overflows_is_an_error_with_a_remedy_that_works(target):
    step = target.client.value_and_grad(series)
    with pytest.raises(gradwire.InvalidArgumentError, match=r"start it as a float.*\n.*factorial \* k"):
        step(8.0, 30)
    assert step(8.0, 30, 1.0) == pytest.approx([math.exp(8)] * 2)


def last(step, first, turns):
    return lambda: scan(lambda carry, _: (step(carry), None), first, length=turns)[0]


GROWING = {
    "doubling": (lambda n: 2 * n, 1, 62),
    "negative": (lambda n: n * 3, -1, 39),
    "shifting": (lambda n: n << 1, 1, 62),
    "squaring": (lambda n: n**2, 2, 5),
    "Fibonacci": (lambda pair: (pair[1], pair[0] + pair[1]), (0, 1), 91),
    "in a branch": (lambda n: cond(n > 0, lambda: n * 2, lambda: n), 1, 62),
}


@pytest.mark.parametrize(("step", "first", "most_turns"), GROWING.values(), ids=GROWING)
def test_it_is_exact_up_to_the_turn_that_overflows(local, step, first, most_turns):
    assert local.function(last(step, first, most_turns))() == last(step, first, most_turns)()
    with pytest.raises(gradwire.InvalidArgumentError, match="too large"):
        local.function(last(step, first, most_turns + 1))()


def test_rows_of_int64_overflow_it_too_unless_that_is_meant(local):
    def factorial(ks):
        return scan(lambda product, k: (product * k, None), 1, ks)[0]

    assert local.function(factorial)(np.arange(1, 21)) == math.factorial(20)
    with pytest.raises(gradwire.InvalidArgumentError, match="too large"):
        local.function(factorial)(np.arange(1, 30))
    with np.errstate(over="ignore"):
        assert local.function(factorial)(np.arange(1, 30)) == factorial(np.arange(1, 30))


def test_a_count_of_steps_has_no_check(local):
    local.function(last(lambda n: n + 1, 0, 5))()
    (loop,) = [step[0].op for step in local.graphs[0].steps if step[0].op.name == "scan"]
    assert [step[0].op.name for step in loop.function.function.steps] == ["constant", "add"]
