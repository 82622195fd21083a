"""A gradient's program is compiled for the shape of one item, and new shapes cost only their own client."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire_server.admission import program_cache
from tests.support.servers import serving, wait_until

RNG = np.random.default_rng(0)


def check_inverse(client, *shape):
    y, g = RNG.standard_normal((2, *shape))
    adjoint = y.swapaxes(-1, -2)
    assert_allclose(client.inverse_grad(y, g), -adjoint @ g @ adjoint, atol=1e-10)


def check_norm(client, shape, axis):
    x = RNG.standard_normal(shape)
    norm = np.sqrt(np.sum(x**2, axis, keepdims=True))
    assert_allclose(client.reduce_grad("frobenius_norm", x, np.ones_like(norm), axis=axis), x / norm)


def test_calls_that_differ_only_in_their_batch_share_one_program(cpu_backend):
    with serving(cpu_backend) as running, gradwire.Client(running.address) as client:
        for batch in (), (1,), (7,), (3, 5), (5000,):
            check_inverse(client, *batch, 3, 3)
        assert running.server.programs.compiles == 1
        for shape, axis in ((24,), 0), ((9, 24), 1), ((2, 3, 4, 6), (2, 3)), ((5, 1, 24, 1), (1, 2)):
            check_norm(client, shape, axis)
        assert running.server.programs.compiles == 2


def test_a_stream_of_new_shapes_stays_within_the_cache(cpu_backend):
    with serving(cpu_backend, max_cache_bytes=512 << 10) as running, gradwire.Client(running.address) as client:
        for length in range(100, 140):
            check_norm(client, (2, length), 1)
        cache = running.server.programs.cache
        assert cache.evictions
        assert 0 < cache.nbytes <= 512 << 10


def test_a_client_whose_shapes_are_compiling_holds_up_neither_others_nor_its_known_shapes(cpu_backend, monkeypatch):
    def compile_gradient(backend, plan):
        if plan.op == "fill_diagonal_grad":
            stuck.append(plan)
            reached.set()
            assert go_on.wait(60)
        return compile_at_once(backend, plan)

    compile_at_once, stuck, reached, go_on = program_cache.compile_gradient, [], threading.Event(), threading.Event()
    monkeypatch.setattr(program_cache, "compile_gradient", compile_gradient)
    with serving(cpu_backend) as running, gradwire.Client(running.address) as one:
        check_inverse(one, 2, 2)
        futures = [one.fill_diagonal_grad.future(np.ones((n, n))) for n in range(20, 30)]
        assert reached.wait(30)
        with gradwire.Client(running.address, timeout=30) as other:
            check_inverse(other, 3, 3)
        assert (one.inverse_grad.future(np.eye(2), np.eye(2)).result(30) == -np.eye(2)).all()
        assert len(stuck) == 1
        go_on.set()
        assert [future.result().sum() for future in futures] == [n * n - n for n in range(20, 30)]


def test_a_program_is_kept_though_the_call_that_asked_for_it_ran_out_of_time(cpu_backend, monkeypatch):
    compile_at_once, go_on = program_cache.compile_gradient, threading.Event()
    monkeypatch.setattr(program_cache, "compile_gradient", lambda *given: go_on.wait(60) and compile_at_once(*given))
    with serving(cpu_backend) as running, gradwire.Client(running.address) as client:
        client.describe()
        with pytest.raises(gradwire.DeadlineExceededError):
            check_inverse(client.with_options(timeout=0.5), 3, 3)
        go_on.set()
        wait_until(lambda: running.server.programs.compiles == 1)


def test_an_integer_sum_names_the_first_cotangent_that_it_cannot_hold(client):
    x = np.zeros((3, 2, 4), np.int8)
    with pytest.raises(gradwire.InvalidArgumentError, match=r"out_grad holds 0\.5, which x's dtype int8"):
        client.reduce_grad("sum", x, [[1, 2, 3, 4], [1, 0.5, 300, 1], [0.25, 1, 1, 1]], axis=1)


def test_a_call_past_a_limit_is_refused_before_anything_is_compiled(cpu_backend):
    with serving(cpu_backend) as running, gradwire.Client(running.address) as client:
        with pytest.raises(gradwire.TooLargeError):
            client.reduce_grad("sum", gradwire.Spec((1 << 20, 1 << 20), np.float32), np.float32(1))
        assert running.server.programs.compiles == 0
