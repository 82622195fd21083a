"""Programs for stacks whose length each run gives."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire
from counting_device import CountingDevice
from gradwire_graph.graph import apply
from gradwire_graph.items import items_of
from gradwire_graph.ops.linalg import Cholesky
from gradwire_graph.reference import evaluate
from gradwire_proto.dtypes import COMPLEX128, FLOAT32, FLOAT64, contents_of
from gradwire_proto.spec import Spec
from gradwire_server.compiler import Batch, LengthNeededError, compile_function, compile_items, compile_loss
from gradwire_server.compiler.tasks import ANY_LENGTH
from tests.support.oracle import Problem
from tests.support.table import TABLE

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def gpu():
    return CountingDevice().backend.target


def item_function(op, **arguments):
    """The graph of one of a call's items, or None if it has none."""
    items = items_of(getattr(gradwire.Client, op)._build(None, **arguments).plan)
    return items.function() if items.count else None


def run_stack(program, items, *arrays):
    results = program.run([contents_of(array) for array in arrays], lambda: None, items=items)
    specs = program.executable.outputs
    return [np.ndarray((items, *spec.shape), spec.dtype, each) for spec, each in zip(specs, results, strict=True)]


def assert_any_length(op, samples, dtypes, *targets):
    for sample in samples:
        for dtype in [dtype for dtype in sample.dtypes if dtypes is None or dtype in dtypes]:
            function = item_function(op, **Problem(sample, dtype).arguments())
            if function and all(node.spec.nbytes < 1 << 20 for node in (*function.inputs, *function.outputs)):
                assert all(compile_items(function, each).any_length for each in targets), (sample.name, dtype)


@pytest.mark.parametrize("op", TABLE)
def test_a_typical_call_has_any_length(loader, gpu, op):
    assert_any_length(op, [TABLE[op].typical], [FLOAT32], loader.target, gpu)


@pytest.mark.slow
@pytest.mark.parametrize("op", TABLE)
def test_every_call_with_small_or_middling_items_has_any_length(loader, gpu, op):
    """The samples take their dtypes in turn. A GPU's plan takes longer to make, so it gets fewer of them."""
    for number, sample in enumerate(TABLE[op].samples):
        targets = [loader.target] if number % 3 else [loader.target, gpu]
        assert_any_length(op, [sample], [sample.dtypes[number % len(sample.dtypes)]], *targets)


@pytest.mark.parametrize(("n", "dtype"), [(3, FLOAT64), (24, FLOAT64), slow(24, COMPLEX128)])
def test_one_program_runs_any_number_of_items_and_gives_each_its_fault(loader, n, dtype):
    one = np.ones((n, n), dtype)
    program = loader.load(compile_items(item_function("solve_grad", a=one, out=one, out_grad=one), loader.target))
    tile, rng = program.executable.stages[-1].tile, np.random.default_rng(0)
    for items in 1, 2, tile + 1, 300 if n > 3 else 20_000:
        a, x, g = rng.standard_normal((3, items, n, n)).astype(dtype)
        a += 4 * n * np.eye(n)
        db = np.linalg.solve(a.conj().mT, g)
        a[1:2] = 0
        da_got, db_got, codes = run_stack(program, items, a, x, g)
        good = np.arange(items) != 1
        assert_array_equal(codes == 0, good)
        assert abs(db_got - db)[good].max() < 1e-13
        assert abs(da_got + db @ x.conj().mT)[good].max() < 1e-13


def test_a_run_writes_nothing_past_its_items(loader):
    one = np.ones((20, 20), FLOAT32)
    program = loader.load(compile_items(item_function("inverse_grad", out=one, out_grad=one), loader.target))
    room = np.full((4, 20, 20), 7, FLOAT32)
    program.run([one.tobytes() * 3] * 2, lambda: None, destinations=[room[:3].data.cast("B")], items=3)
    assert_array_equal(room[:, -1, -1], [-400, -400, -400, 7])
    with pytest.raises(ValueError, match="smaller"):
        program.run([one.tobytes() * 3] * 2, lambda: None, items=4)


def test_a_call_is_charged_for_its_items_up_to_the_whole(loader):
    one = np.ones((32, 32), FLOAT32)
    program = loader.load(compile_items(item_function("inverse_grad", out=one, out_grad=one), loader.target))
    assert 0 < program.peak_bytes_for(1) <= 4 * one.nbytes
    assert program.peak_bytes_for(10) == pytest.approx(10 * program.peak_bytes_for(1), rel=0.01)
    assert program.peak_bytes_for(10**9) == program.peak_bytes < 3 * loader.target.tile_bytes


def test_a_large_item_is_compiled_by_itself(loader):
    one = np.ones((512, 512), FLOAT32)
    executable = compile_items(item_function("inverse_grad", out=one, out_grad=one), loader.target)
    assert not executable.any_length
    assert executable.outputs == [Spec(one.shape, FLOAT32)]


def layer(x, w):
    """vmap merges the items with the rows of x, to make one product with the shared w."""
    return apply("tanh", x @ apply("exp", w)).reduce("sum", 0, 1)


@pytest.mark.parametrize("shape", [slow((5, 3, 2)), slow((3, 40, 20)), (30, 20, 40), slow((1, 20, 40))], ids=str)
@pytest.mark.parametrize("mapped", [(0,), (1,), (0, 1)], ids=str)
def test_a_batch_of_losses_may_share_inputs(loader, gpu, traced, run, shape, mapped):
    (m, k, n), rng = shape, np.random.default_rng(0)
    x, w = rng.standard_normal((37, m, k)) / k, rng.standard_normal((37, k, n))
    function, batch = traced(layer, x[0], w[0]), Batch(mapped, None)
    assert compile_loss(function, (0, 1), gpu, batch=batch).any_length
    program = loader.load(compile_loss(function, (0, 1), loader.target, batch=batch))
    value, dx, dw = run_stack(program, 37, x if 0 in mapped else x[0], w if 1 in mapped else w[0])
    x, w = (stack if index in mapped else stack[[0] * 37] for index, stack in enumerate((x, w)))
    y = np.tanh(x @ np.exp(w))
    assert_allclose(value, y.sum((1, 2)), atol=1e-12)
    assert_allclose(dx, (1 - y * y) @ np.exp(w).mT, atol=1e-12)
    assert_allclose(dw, x.mT @ (1 - y * y) * np.exp(w), atol=1e-12)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(layer, [(3, 1000), (1000, 200)]), (lambda a: Cholesky()(a).reduce("sum", 0, 1), [(3, 3)])],
    ids=["large shared data", "a check that raises"],
)
def test_some_batches_of_losses_need_a_length(loader, traced, function, shapes):
    function = traced(function, *[Spec(shape, FLOAT64) for shape in shapes])
    with pytest.raises(LengthNeededError):
        compile_loss(function, (0,), loader.target, batch=Batch((0,), None))


def test_an_axis_may_happen_to_have_the_length_that_stands_for_any(loader, traced, run):
    x = np.random.default_rng(0).standard_normal(2 * ANY_LENGTH)

    def function(x):
        pairs = apply("square", x).reshape((ANY_LENGTH, 2))
        return [pairs.reduce("max", 1), (pairs.reshape((2, ANY_LENGTH)) + 1).reduce("sum", 0)]

    graph = traced(function, x)
    for got, right in zip(run(compile_function(graph, loader.target), x), evaluate(graph, [x]), strict=True):
        assert abs(got - right).max() < 1e-13
