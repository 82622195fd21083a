"""`explain`. No test asserts how long anything takes, only where a far larger share of the work is put."""

import time

import numpy as np
import pytest

import gradwire

X = np.linspace(0, 1, 600)


def pairs(w, x):
    cheap = np.sum(w * w)
    costly = np.sum(np.sin(w[0] * x[:, None] * x))  # <script>alert("&")</script>
    return cheap + costly


def lines_of(kernel, function):
    return {place.line - function.__code__.co_firstlineno for place in kernel.lines if place.file == __file__}


def test_it_reports_each_phase_the_memory_and_the_costliest_lines(target):
    step, held = target.client.value_and_grad(pairs, retrace=False), target.client.hold(X)
    first, second = (step.explain(np.ones(3), held) for _ in range(2))
    assert first.compile_seconds > second.compile_seconds == 0
    assert min(second.trace_seconds, second.queue_seconds, second.compute_seconds, second.wire_seconds) > 0
    assert second.peak_bytes > X.nbytes
    assert "sin" in second.kernels[0].ops
    assert 2 in lines_of(second.kernels[0], pairs)
    assert 0 < sum(kernel.seconds for kernel in second.kernels) < second.compute_seconds
    assert all(words in str(second) for words in ("trace", "wire", "KiB", "test_explain.py:", "<script>"))
    assert "&lt;script&gt;alert(&quot;&amp;&quot;)" in second._repr_html_()
    assert "<script" not in second._repr_html_()
    assert step(np.ones(3), held)[0] == pytest.approx(pairs(np.ones(3), X))


def test_it_sees_inside_loops_and_library_calls(target):
    def function(a):
        def turn(y, _):
            return np.tanh(y), None

        y = gradwire.scan(turn, a, None, length=5)[0]
        return np.linalg.inv(y + np.eye(40))

    kernels = target.client.function(function).explain(np.full((40, 40), 0.01)).kernels
    assert any("tanh" in kernel.ops and 2 in lines_of(kernel, function) for kernel in kernels)
    assert any("inverse" in kernel.ops and 5 in lines_of(kernel, function) for kernel in kernels)


def test_it_says_what_to_change(client):
    def slow_to_trace(w):
        time.sleep(0.5)
        return w * w

    def advice(loss, *args, **options):
        step = client.grad(loss, **options)
        step(*args)
        return " ".join(step.explain(*args).advice)

    assert "retrace=False" in advice(slow_to_trace, 1.0)
    assert "retrace" not in advice(slow_to_trace, 1.0, retrace=False)
    data = np.ones((300_000, 2))
    assert "client.hold() once, unless they change: float64[300000, 2]" in advice(lambda w, x: w * x[0, 0], 1.0, data)
    assert "hold" not in advice(lambda w, x: w * x[0, 0], 1.0, client.hold(data))


def test_a_single_call_has_phases_but_no_kernels_and_errors_are_raised(target):
    for eye in np.eye(3), target.client.hold(np.eye(3)):
        found = target.client.inverse_grad.explain(eye, np.eye(3))
        assert found.compute_seconds > 0
        assert (found.kernels, found.peak_bytes) == ((), None)
    with pytest.raises(gradwire.NotDifferentiableError, match="singular"):
        target.client.function(np.linalg.inv).explain(np.zeros((2, 2)))


def test_it_tells_of_values_that_were_fetched_and_of_a_first_upload(client):
    step = client.grad(lambda w, x: w * x.sum() if w > 0 else w)
    step(1.0, X)
    fetched, *_, upload = step.explain(1.0, client.hold(X)).advice
    assert "1 more round trip." in fetched
    assert "sends its held arrays" in upload
