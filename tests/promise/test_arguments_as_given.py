"""A loss sees the arguments that it was given: their types, their structure, and their text."""

import collections.abc
import dataclasses
import functools
import json
import logging
import math
import numbers
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import xarray as xr
from numpy.testing import assert_allclose, assert_equal
from scipy import sparse

import gradwire

V, M = np.array([1.0, 2, 4]), np.array([[2.0, 1, 0], [0, 4, 1], [1, 0, 6]])
CLASSES = np.ndarray, float, int, complex, bool, list, tuple, np.generic, np.floating, np.float32, np.integer, np.bool_
CLASSES += numbers.Number, numbers.Real, numbers.Integral, pd.Series, pd.DataFrame, xr.DataArray
CLASSES += collections.abc.Iterable, collections.abc.Sized, collections.abc.Sequence, collections.abc.Hashable


@functools.singledispatch
def _dispatched(x):
    return "other"


_dispatched.register(np.ndarray, lambda x: "array")
_dispatched.register(float, lambda x: "float")


def type_tests(x):
    by_class = [isinstance(x, kind) for kind in CLASSES]
    by_method = hasattr(x, "__len__"), hasattr(x, "__iter__"), np.iterable(x)
    return *by_class, *by_method, np.isscalar(x), sparse.issparse(x), _dispatched(x)


@pytest.mark.parametrize("retrace", [True, False])
@pytest.mark.parametrize("w", [0.5, 1j, np.float64(2), np.float32(2), V], ids=repr)
def test_type_tests_give_the_local_answers(local, w, retrace):
    def look(w, data):
        values = w, w * 2, np.exp(w), data, data[0], data.sum() > 0, data.argmax(), data[:1], abs(w) > 0 * data
        seen.append([*map(type_tests, values)])
        return np.sum(abs(w))

    seen = []
    look(w, V)
    for data in V, local.hold(V):
        local.grad(look, retrace=retrace)(w, data)
        local.function(lambda w, data: gradwire.grad(look)(w, data))(w, data)
    assert seen[1:] == seen[:1] * 4


def test_type_tests_of_held_labelled_and_listed_values(local):
    held, series, seen = local.hold(V), pd.Series(V), []

    def look(w, listed, data):
        seen.append([type_tests(x) for x in (data, listed, w * series, w * pd.DataFrame(M), w * xr.DataArray(V))])
        return w * listed[0]

    look(2.0, [1.0, 2.0], V)
    look(2.0, [1.0, 2.0], held)
    local.grad(lambda w, listed: look(w, listed, held), (0, 1))(2.0, [1.0, 2.0])
    assert seen[1:] == seen[:1] * 2


def test_a_branch_on_a_type_is_the_local_one(target):
    def loss(w, weights, a):
        r = a @ w if sparse.issparse(a) else w
        r = r * weights if isinstance(weights, np.ndarray) else r
        return np.sum(r * (3 if np.isscalar(w[0]) else 1), keepdims=True)

    gradient = target.client.grad(loss)(V, V, target.client.hold(sparse.csr_array(M)))
    assert_allclose(gradient, 3 * V @ M)


def test_a_scalar_cannot_be_iterated(local):
    for use in list, len, sum:
        with pytest.raises(TypeError, match="not iterable"):
            local.grad(use)(2.0)


def test_libraries_still_make_plain_arrays_of_data(local):
    def loss(w, x):
        return w * (pd.Series(V).isin(x[0]).sum() + pd.DataFrame(x).to_numpy().sum() + sparse.csr_array(x).sum())

    assert local.grad(loss)(1.0, M) == local.grad(loss)(1.0, local.hold(M)) == loss(1.0, M)


@pytest.mark.parametrize("use", [lambda w: json.dumps({"w": w}), lambda w: pd.concat([w * pd.Series(V)] * 2)])
def test_an_error_that_another_library_raises_for_a_stand_in_is_told(local, use):
    def loss(w):
        try:
            use(w)
        except TypeError:
            return 3 * w
        return w

    with pytest.warns(RuntimeWarning, match=r"(dumps of json|concat of pandas) was given .*\n  at .*as_given.py"):
        local.grad(loss)(2.0)
    with pytest.raises(TypeError, match="was given a traced value"):
        local.grad(lambda w: use(w))(2.0)


def test_a_loss_may_catch_the_error_of_a_library_that_had_real_values(local):
    def loss(w, x):
        try:
            return w * scipy.linalg.cholesky(-x)[0, 0]
        except np.linalg.LinAlgError:
            return 3 * w

    with warnings.catch_warnings(action="error"):
        assert local.grad(loss)(2.0, M) == 3


@pytest.mark.parametrize("retrace", [True, False])
def test_lists_of_arrays_are_trees(target, retrace):
    def loss(encoder, decoder):
        return sum((depth + 1) * np.sum(w**2) for depth, w in enumerate(encoder + decoder))

    encoder, decoder = target.client.grad(loss, (0, 1), retrace=retrace)([V, V], [V, V])
    assert_equal(encoder + decoder, [2 * V, 4 * V, 6 * V, 8 * V])


@pytest.mark.parametrize("p", [(0.5, 1j), [V.astype("f"), V], [np.float32(1), 2.0], [np.array(1.0), 2.0]], ids=str)
def test_each_leaf_keeps_its_dtype(local, p):
    gradient = local.grad(lambda p: np.sum(abs(p[0]) ** 2 + abs(p[1]) ** 2) / 2)(p)
    assert type(gradient) is type(p)
    assert [np.asarray(x).dtype for x in gradient] == [np.asarray(x).dtype for x in p]


def test_each_leaf_keeps_its_rules(local):
    series = [pd.Series([1, np.nan, 3]), pd.Series(V)]
    assert local.value_and_grad(lambda p: p[0].sum() + p[1].var())(series)[0] == pytest.approx(4 + V.var(ddof=1))
    with pytest.raises(gradwire.InvalidArgumentError, match=r"argument 0\[0\] is a masked array"):
        local.grad(lambda p: p[0].sum())([np.ma.masked_greater(V, 3)] * 2)


@pytest.mark.parametrize("p", [[1.0, 2], (1.0, np.float64(2)), [[1.0, 2.0], [3.0, 4.0]]], ids=str)
def test_a_list_of_plain_numbers_is_one_array(local, p):
    def loss(p):
        changed = p.copy()
        changed[0] = 0
        terms = p**2, p * 2.0, p + 1, -p, p[::-1], p * p, p + np.ones(2), changed, gradwire.stop_gradient(p), p.T
        return sum(map(np.sum, terms)) + np.sum([*p, 0.0][1]) + np.sum(np.concatenate([p, p]))

    assert_equal(local.value_and_grad(loss)(p), local.value_and_grad(loss)(np.array(p)))


@pytest.mark.parametrize("retrace", [True, False])
@pytest.mark.parametrize(
    "use",
    [
        lambda p: p + [0.0],  # noqa: RUF005
        lambda p: [0.0] + p,  # noqa: RUF005
        lambda p: p * 2,
        lambda p: 2 * p,
        lambda p: p[:1] + p[1:],
        lambda p: p.copy() + p,
        lambda p: p[0] * (p == [1.0, 2.0]),
    ],
)
def test_an_operator_that_a_list_reads_otherwise_is_refused(local, use, retrace):
    with pytest.raises(gradwire.UntraceableError, match=r"pass an array .* list\(p\).*\n  at .*lambda p"):
        local.grad(lambda p: np.sum(use(p)), retrace=retrace)([1.0, 2.0])


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array, sparse.lil_matrix])
def test_a_held_sparse_matrix_is_of_its_own_class_and_format(local, kind):
    def look(a):
        tests = sparse.issparse(a), sparse.isspmatrix(a), sparse.isspmatrix_csc(a), isinstance(a, kind)
        return *tests, a.format, a.T.format, a.data.tolist(), (a != 0).sum(), a.tocsr().toarray().tolist()

    assert look(pickle.loads(pickle.dumps(local.hold(kind(M))))) == look(kind(M))


def test_scipy_takes_a_held_sparse_matrix_for_its_own(local):
    def loss(w, a):
        others = sparse.vstack([a, a]), sparse.csc_array(a), sparse.eye(3) + a, sparse.csr_array(M) @ a
        return sum(np.sum(each @ w) for each in others) + w @ sparse.linalg.spsolve(a, V)

    assert local.value_and_grad(loss)(V, local.hold(sparse.csr_array(M)))[0] == pytest.approx(
        loss(V, sparse.csr_array(M))
    )


@pytest.mark.parametrize(
    "edit",
    [
        lambda a: a.setdiag(0),
        lambda a: a.resize(2, 3),
        lambda a: a.__imul__(2),
        lambda a: a.__setitem__((0, 0), 5),
        lambda a: setattr(a, "data", 2 * a.data),
        lambda a: a.data.fill(0),
        lambda a: a.tocsr().setdiag(0),
        lambda a: a.tocoo(copy=False).data.fill(0),
    ],
)
def test_an_edit_of_a_held_sparse_matrix_is_refused(local, edit):
    held = local.hold(sparse.csr_array(M))
    for attempt in lambda: edit(held), lambda: local.grad(lambda w, a: (edit(a), np.sum(a @ w))[1])(V, held):
        with pytest.raises((gradwire.UntraceableError, ValueError), match=r"edit its .copy|read-only"):
            attempt()
    edit(held.copy())
    assert_equal(held.toarray(), M)


@dataclasses.dataclass
class Scale:
    log_s: float
    s: float = dataclasses.field(init=False)

    def __post_init__(self):
        self.s = np.exp(self.log_s)


@dataclasses.dataclass(frozen=True)
class Frozen:
    log_s: float

    def __post_init__(self):
        object.__setattr__(self, "s", np.exp(self.log_s))


@dataclasses.dataclass
class Optional:
    log_s: float
    s: float | None = None

    def __post_init__(self):
        if self.s is None:
            self._derive()

    def _derive(self):
        self.s = np.exp(self.log_s)


@dataclasses.dataclass(slots=True)
class Overwritten:
    log_s: float
    s: float = 0.0

    def __post_init__(self):
        self.log_s = self.log_s + 0.0
        self.s = np.exp(self.log_s)


@dataclasses.dataclass
class OwnInit:
    log_s: float
    s: float

    def __init__(self, log_s):
        self.log_s, self.s = log_s, np.exp(log_s)


@pytest.mark.parametrize("kind", [Scale, Frozen, Optional, Overwritten, OwnInit])
def test_the_gradient_goes_through_a_derived_field(local, kind):
    def loss(p):
        return p.s**2

    assert local.grad(loss)(kind(0.0)).log_s == local.grad(loss, retrace=False)(kind(0.0)).log_s == 2
    assert local.grad(lambda tree: loss(tree["p"][0]))({"p": [kind(0.0)]})["p"][0].log_s == 2
    assert local.hessian(loss)(kind(0.0)).log_s.log_s == 4
    assert local.grad(lambda t: gradwire.grad(loss)(kind(t)).log_s)(0.0) == 4


def test_a_derived_field_on_a_server(target):
    assert target.client.value_and_grad(lambda p: p.s**2)(Scale(0.0))[1].log_s == 2


def test_a_field_that_is_not_derived_is_a_parameter(local):
    @dataclasses.dataclass
    class Layer:
        w: np.ndarray

        def __post_init__(self):
            self.b = np.zeros_like(self.w)

    assert_equal(local.grad(lambda layer: V @ (layer.w + layer.b))(Layer(V)).b, V)
    assert vars(local.grad(lambda p: p.s**2)(Optional(0.0, 3.0))) == {"log_s": 0, "s": 6}


def test_a_derived_field_that_cannot_be_traced_is_refused(local):
    @dataclasses.dataclass
    class ByMath:
        log_s: float

        def __post_init__(self):
            self.s = math.exp(self.log_s)

    with pytest.raises(gradwire.UntraceableError, match=r"may compute s from log_s.*make s a property"):
        local.grad(lambda p: p.s**2)(ByMath(0.0))


@pytest.mark.parametrize("key", [str, repr, "{}".format, lambda row: f"{row[0]:.1f}"])
def test_data_has_its_local_text(client, key):
    def loss(w, rows, labels):
        cache = {}
        for row in rows:
            cache.setdefault(key(row), row @ w)
        keys.append([*cache, f"{labels[0]}", f"class {labels[1]:03d}", key(rows[0] * 2), str(labels)])
        return sum(cache.values())

    keys, rows, labels = [], M[[0, 1, 0, 2]], np.array([7, 8])
    loss(V, rows, labels)
    assert_equal(client.grad(loss)(V, rows, client.hold(labels)), M.sum(0))
    assert keys[0] == keys[1]


def test_printing_and_logging_are_harmless(local, capsys, caplog):
    def show(x):
        print(x, f"{x}", f"{x.sum():.3f}", [x], x * pd.Series(V))
        logging.getLogger().warning(f"{x}")
        warnings.warn(f"{x}", stacklevel=1)
        return x @ x

    with warnings.catch_warnings(action="ignore"):
        for loss in show, lambda w: gradwire.vmap(show)(w * M).sum():
            local.grad(loss)(V)
            local.grad(loss, retrace=False)(V)
    assert len(local.graphs) == 4
    assert "traced float64[3]" in capsys.readouterr().out
    assert "traced float64[3]" in caplog.text


def test_text_that_is_unknown_decides_nothing(local):
    for loss in lambda w: w[0] * {"1.0": 2}.get(f"{w[0]}", 1), lambda w: w[0] * (str(w[0]) == "1.0"):
        with pytest.raises(gradwire.UntraceableError, match=r"has no text.*\n  at .*as_given.py"):
            local.grad(loss)(V)
    assert_equal(local.grad(lambda w: sum({f"key {x}": x**2 for x in w}.values()))(V), 2 * V)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("retrace", [True, False])
def test_a_dataclass_may_check_and_convert_its_fields(local, retrace):
    @dataclasses.dataclass
    class Checked:
        w: np.ndarray
        b: np.ndarray | None = None
        start: dataclasses.InitVar[float] = 0.0

        def __post_init__(self, start):
            self.w = np.asarray(self.w, float)
            if not np.all(np.isfinite(self.w)):
                raise ValueError
            if self.b is None:
                self.b = np.full(self.w.shape, start)

    @dataclasses.dataclass
    class Drawn:
        w: np.ndarray

        def __post_init__(self):
            self.b = rng.normal(size=len(self.w))

    rng = np.random.default_rng(0)
    layers, state = (Checked(V), Drawn(V)), rng.bit_generator.state
    for layer in layers:
        gradient = local.grad(lambda p: V @ (p.w + 2 * p.b), retrace=retrace)(layer)
        assert_equal([gradient.w, gradient.b], [V, 2 * V])
    assert rng.bit_generator.state == state


def test_a_derived_field_that_is_out_of_date_is_reported(local):
    p = Scale(0.0)
    p.log_s -= 0.1
    with pytest.warns(RuntimeWarning, match="Scale.s is no longer what Scale computes"):
        assert vars(local.grad(lambda p: p.s**2)(p)) == {"log_s": 0, "s": 2}
