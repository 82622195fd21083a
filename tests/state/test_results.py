"""What `hold=`, `hold` and `fetch` give, and how long the server keeps it."""

import asyncio
import copy
import dataclasses
import multiprocessing
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire
from gradwire._trace.trees import flatten
from gradwire_proto.dtypes import BFLOAT16
from tests.support.inverses import is_inverse_grad, lopsided
from tests.support.relay import relay
from tests.support.servers import run_program, serving, wait_until
from tests.support.training import ROWS, bits_of, bytes_of, first_state, train

X = np.arange(1.0, 4.0)
MIB = 1 << 20


@pytest.fixture
def server(cpu_backend):
    with serving(cpu_backend) as running:
        yield running


@pytest.fixture
def client(server):
    with gradwire.Client(server.address) as client:
        yield client


def cubes(x):
    return np.sum(x**3)


def held_leaves(tree):
    return [isinstance(leaf, gradwire.Held) for leaf in flatten(tree)[0]]


def test_a_job_that_holds_its_state_trains_as_one_that_sends_it(target):
    (state, values), (expected, expected_values) = (train(target.client, 4, hold=hold) for hold in (True, False))
    assert all(held_leaves(state))
    assert_allclose(values, expected_values, rtol=1e-5)
    for got, right in zip(flatten(target.client.fetch(state))[0], flatten(expected)[0], strict=True):
        assert_allclose(got, right, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("retrace", [True, False])
@pytest.mark.parametrize("method", ["value_and_grad", "grad", "function", "jacobian", "hessian", "hvp"])
def test_every_method_that_takes_a_function_can_hold(target, method, retrace):
    make, arguments = getattr(target.client, method), (X, X)[: 1 + (method == "hvp")]
    results = make(cubes, retrace=retrace, hold=True)(*arguments)
    assert all(held_leaves(results))
    assert bits_of(target.client.fetch(results)) == bits_of(make(cubes)(*arguments))


@pytest.mark.parametrize(
    ("hold", "expected"),
    [
        (0, "xx.."),
        (1, "..x."),
        (-1, "...x"),
        ((0, 2), "xx.x"),
        ([2], "...x"),
        (True, "xxxx"),
        (False, "...."),
        ((), "...."),
    ],
)
def test_positions_count_the_items_of_the_returned_tuple(client, hold, expected):
    results = client.function(lambda x: ({"a": x, "b": -x}, x.sum(), x[:0]), hold=hold)(X)
    assert held_leaves(results) == [each == "x" for each in expected]
    assert bits_of(results) == bits_of([X, -X, X.sum(), X[:0]])


def test_anything_but_a_tuple_or_a_list_is_one_result(client):
    assert held_leaves(client.function(lambda x: {"a": x, "b": -x}, hold=0)(X)) == [True, True]
    with pytest.raises(gradwire.InvalidArgumentError, match="position 1, but the function gives one result, an array"):
        client.function(np.negative, hold=1)(X)
    with pytest.raises(gradwire.InvalidArgumentError, match="hold is 'state'; expected True, False, the position"):
        client.function(np.negative, hold="state")


def test_futures_hold_too_and_copy_their_arguments(client):
    step, x = client.function(lambda s, x: s + x, retrace=False, hold=True), X.copy()
    future = step.future(step(X, X), x)
    x[:] = 0
    assert_array_equal(asyncio.run(asyncio.wait_for(step.aio(future.result(), X), 30)), 4 * X)


def test_a_result_is_an_argument_to_any_call_and_an_array_anywhere_else(target):
    client, y = target.client, lopsided(5)
    held = client.function(np.positive, hold=True)(y)
    assert is_inverse_grad(client.inverse_grad(held, held), y)
    assert_array_equal(client.grad(lambda w: np.sum(w * held))(y), y)
    assert_array_equal(client.grad(lambda w: np.sum(w * w) if w[0, 0] == y[0, 0] else np.sum(w))(held), 2 * y)
    assert_array_equal(held.T @ held + 1, y.T @ y + 1)
    total, count = client.function(lambda x: (cubes(x), np.argmax(x)), hold=True)(X)
    assert (f"{total:.1f}", round(total, -1), "abc"[count]) == ("36.0", 40, "c")
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(held)[0] = 0
    client.fetch(held)[:] = 0
    assert_array_equal(held, y)


def test_its_shape_its_copies_and_a_branch_on_it_fetch_nothing(client):
    held = client.function(np.negative, hold=True)(X)
    twins = copy.deepcopy({"x": held})["x"], client.hold(held)
    assert (held.shape, held.ndim, held.size, held.nbytes, len(held)) == ((3,), 1, 3, 24, 3)
    assert repr(held) == "<gradwire.Held float64[3]>"
    assert not hasattr(held, "keys")
    assert client.function(lambda x: x.sum() if np.all(np.isfinite(x)) else 0)(held) == -6
    assert held._is_only_on_server
    held.close()
    assert_array_equal(twins, [-X, -X])
    with pytest.raises(gradwire.InvalidArgumentError, match="is closed"):
        client.function(cubes)(held)


def test_a_loop_traces_and_compiles_once(client, server):
    step, state = client.function(lambda s: {"x": 2 * s["x"]}, retrace=False, hold=True), client.hold({"x": X})
    for _ in range(3):
        state = step(state)
    assert len(step._build._traces._entries) == server.server.programs.compiles == 1


def test_a_result_that_needed_guards_is_the_guarded_one(target):
    gradient = target.client.grad(lambda x: np.sum(np.where(x > 1, np.sqrt(x - 1), 3 * x)), hold=True)
    assert_array_equal(gradient(np.array([0.5, 5])), [3, 0.25])


@pytest.mark.parametrize("shared_memory", [True, False])
def test_large_results_travel_beside_held_ones(cpu_backend, shared_memory):
    x = np.arange(float(MIB // 2))
    with serving(cpu_backend, shared_memory=shared_memory) as running, gradwire.Client(running.address) as client:
        for hold in 0, 1, True:
            step = client.function(lambda x: (x + 1, x + 2), retrace=False, hold=hold)
            for _ in range(2):  # the second goes directly
                assert_array_equal(client.fetch(step(x)), [x + 1, x + 2])


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass
class Layer:
    weights: object
    activation: str = "tanh"


def test_a_tree_is_held_and_fetched_leaf_by_leaf(client):
    tree = {"layers": [Layer(X), Layer(np.float32(X))], "pair": Pair(1, ()), "none": None}
    held = client.hold(tree)
    assert held_leaves(held) == [True] * 3
    fetched = client.fetch(held)
    assert flatten(fetched)[1] == flatten(tree)[1]
    assert bits_of(fetched) == bits_of(tree)
    assert client.hold([[1, 2.0], [3, 4]]).shape == (2, 2)
    with pytest.raises(gradwire.InvalidArgumentError, match=r"array\['b'\]\[0\] is a masked array"):
        client.hold({"a": X, "b": [np.ma.array(X)]})
    with pytest.raises(gradwire.InvalidArgumentError, match="array is a generator; make a list"):
        client.hold(x for x in [X])


@pytest.mark.parametrize("library", ["torch", "jax", "paddle"])
def test_the_frameworks_tensors_are_held_with_their_dtypes(client, library):
    module = pytest.importorskip(library)
    make = {
        "torch": lambda dtype: module.tensor(X, dtype=getattr(module, dtype), requires_grad=True),
        "jax": lambda dtype: module.numpy.asarray(X, dtype),
        "paddle": lambda dtype: module.to_tensor(X, stop_gradient=False).astype(dtype),
    }[library]
    doubled = client.function(lambda xs: [x + x for x in xs])(client.hold([make("bfloat16"), make("float32")]))
    assert [each.dtype for each in doubled] == [BFLOAT16, np.float32]
    assert_array_equal(np.array(doubled, float), [2 * X, 2 * X])


def test_a_result_goes_to_another_client_and_into_a_pickle(client, cpu_backend):
    negated = client.function(np.negative, hold=True)
    assert_array_equal(pickle.loads(pickle.dumps(negated(X))), -X)
    with serving(cpu_backend) as elsewhere, gradwire.Client(elsewhere.address) as other:
        assert other.function(cubes)(negated(X)) == -36
        assert elsewhere.server.programs.compiles == 1  # it got the values, and not the recipe


@pytest.mark.slow
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_worker_process_can_be_given_a_result(server, method):
    program = f"""
        import multiprocessing
        step = client.function(lambda s: s + 1, retrace=False, hold=True)
        small, large = step(step(np.zeros(3))), step(np.zeros(1 << 18))
        context = multiprocessing.get_context({method!r})
        if {method!r} == "fork":  # it inherits them, with no values
            (child := context.Process(target=lambda: print(client.fetch(step(small)), flush=True))).start()
            child.join()
        with context.Pool(1) as pool:
            print(pool.map(np.sum, [small, large]) == [6, 1 << 18], step(small))
    """
    finished = run_program(server.address, program)
    assert finished.stdout.decode() == "[3. 3. 3.]\n" * (method == "fork") + "True [3. 3. 3.]\n", finished.stderr


def test_a_loop_that_drops_its_state_needs_room_for_two(cpu_backend):
    with serving(cpu_backend, max_held_bytes=2 * MIB + 4096) as running, gradwire.Client(running.address) as client:
        step, state = client.function(lambda s: s + 1, retrace=False, hold=True), np.zeros(MIB // 8)
        for _ in range(20):
            state = step(state)
        assert_array_equal(state, 20)
        assert client.describe().usage["held_evictions"] == 0


def test_each_result_is_freed_when_it_is_closed_or_dropped(client, server):
    held = server.server.held
    first, second, third = client.function(lambda x: (x + 1, x + 2, x + 3), hold=True)(np.zeros(MIB // 8))
    assert held.nbytes // MIB == 3
    first.close()
    assert held.nbytes // MIB == 2
    del second
    wait_until(lambda: held.nbytes // MIB == 1)
    assert client.function(np.max)(third) == 3
    client.close()
    assert held.nbytes == 0


def test_a_failed_call_and_an_explained_one_leave_nothing(client, server):
    factor = client.function(np.linalg.cholesky, hold=True)
    with pytest.raises(gradwire.NotDifferentiableError):
        factor(-np.eye(2))
    assert factor.explain(np.eye(2)).compute_seconds > 0
    wait_until(lambda: server.server.held.nbytes == 0)


def test_results_past_the_limit_are_refused_before_they_are_computed(cpu_backend):
    with (
        serving(cpu_backend, max_held_bytes=MIB) as running,
        gradwire.Client(running.address) as client,
        pytest.raises(gradwire.TooLargeError, match=r"results to hold take 2,09.*--max-held-bytes"),
    ):
        client.function(lambda x: np.tile(x, MIB // 4), hold=True)(X[:1])


@pytest.mark.slow
def test_a_process_that_dies_leaves_no_results(server, monkeypatch):
    monkeypatch.setattr("gradwire_server.admission.holdings._LINGER_SECONDS", 0)
    program = "held = client.function(np.negative, hold=True)(np.ones(3)); time.sleep(0.4); os._exit(0)"
    assert run_program(server.address, program).returncode == 0
    assert server.server.programs.compiles == 1
    wait_until(lambda: server.server.held.nbytes == 0)


def test_only_the_batches_and_three_per_cent_of_the_state_travel(server, monkeypatch):
    # However quick this machine is, snapshots come as often as their bytes allow.
    monkeypatch.setattr("gradwire._held.snapshots._TIME_FACTOR", 0)
    steps, sizes = 500, {"features": 64, "hidden": 1024}
    with relay(server.address) as (address, traffic), gradwire.Client(address) as client:
        state, _ = train(client, steps, **sizes)
        client.fetch(state)
    state_bytes, beside_batches = bytes_of(first_state(**sizes)), traffic.nbytes - steps * ROWS * 64 * 4
    assert 8 * state_bytes < beside_batches < steps * 0.03 * state_bytes
