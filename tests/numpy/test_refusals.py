"""Each refusal names the one thing that failed, its remedy, and the user's line."""

import math

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.spatial
import scipy.special
import scipy.stats
from scipy.signal import convolve

import gradwire
import gradwire.scipy.linalg

X = np.array([[2.0, 1], [1, 3]])


def add_in_place(x):
    x += 1


def assign_to_a_view(x):
    x.T[0][1:] = 1


def store(x):
    np.zeros(2)[0] = x[0, 0]


def store_a_row(x):
    np.zeros((2, 2))[0] = x[0]


def add_to_plain(x):
    (_ := np.zeros((2, 2))).__iadd__(x)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda x: np.unwrap(x), "np.unwrap is not supported; docs/functions.md lists"),
        (lambda x: np.apply_along_axis(np.sum, 0, x), "np.apply_along_axis is not supported; use gradwire.vmap"),
        (lambda x: x.view(int), "the method view is not supported"),
        (lambda x: np.multiply.at(+x, [0], 2), "np.multiply.at is not supported; only np.add.at"),
        (lambda x: np.exp(x, casting="no"), "np.exp is not supported with these arguments; leave out 'casting'"),
        (lambda x: np.exp(x, where=x > 0), "where= leaves the other elements undefined; give out= too"),
        (lambda x: gradwire.scipy.linalg.qr(x, pivoting=True), "with these arguments; leave out 'pivoting'"),
        (lambda x: np.random.default_rng(0).shuffle(+x), r"shuffle is not supported for a matrix; write x = x\[rng"),
        (lambda x: np.place(+x, x > 0, 1), r"np.place is not supported; write x\[mask\] = values"),
        (lambda x: setattr(+x, "shape", 4), r"cannot be set; write x = x.reshape"),
        (add_in_place, r"an argument, .* cannot be edited; edit its .copy\(\)"),
        (assign_to_a_view, "cannot be edited"),
        (lambda x: np.exp(x, out=x), "cannot be edited"),
        (lambda x: np.fill_diagonal(x, 0), "cannot be edited"),
        (store, "cannot be stored in a plain array; make that array with `import gradwire.numpy as np`"),
        (store_a_row, "cannot be stored in a plain array"),
        (add_to_plain, "cannot be stored in a plain array"),
        (lambda x: math.exp(x[0, 0]), "cannot become a Python number; keep it an array, with np.exp"),
        (lambda x: float(x.sum()), "cannot become a Python number"),
        (lambda x: x.sum().item(), "cannot become a Python number"),
        (lambda x: x.tolist(), "cannot become a Python number"),
        (lambda x: np.array([x[0, 0], 1]), "cannot become a plain array; with `import gradwire.numpy as np`"),
        (lambda x: X.dot(x), r"write a @ b for a.dot\(b\)"),
        (lambda x: scipy.sparse.coo_array(X).dot(x), r"write a @ b for a.dot\(b\)"),
        (lambda x: scipy.linalg.schur(x), "use gradwire.scipy.* in its place"),
        (lambda x: scipy.linalg.inv(x), "use gradwire.scipy.linalg in its place"),
        (lambda x: scipy.stats.norm.logpdf(x), "use gradwire.scipy.stats in its place"),
        (lambda x: scipy.stats.norm(x[0, 0]).logpdf(1), "use gradwire.scipy.stats in its place"),
        (lambda x: scipy.special.logsumexp(x), "use gradwire.scipy.special in its place"),
        (lambda x: scipy.spatial.distance.cdist(x, x), "use gradwire.scipy.spatial in its place"),
        (lambda x: scipy.special.jv(2, x), "scipy.special.jv is not supported; only the Bessel functions of orders"),
        (lambda x: scipy.special.erf(x * 1j), "not supported for complex numbers"),
        (lambda x: convolve(x, x), "convolve of scipy.signal makes a plain array"),
        (lambda x: gradwire.scipy.linalg.schur(x), "scipy.linalg.schur is not supported; docs/functions.md lists"),
        (lambda x: gradwire.scipy.stats.skew(x), "scipy.stats.skew is not supported; docs/functions.md lists"),
        (lambda x: gradwire.scipy.stats.norm.ppf(x), "scipy.stats.norm.ppf is not supported"),
    ],
)
@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_what_cannot_be_traced(local, loss, words):
    line = loss.__code__.co_firstlineno + (loss.__name__ != "<lambda>")
    with pytest.raises(gradwire.UntraceableError, match=rf"{words}.*\n  at .*test_refusals.py, line {line}: "):
        local.grad(loss)(X)


def test_any_function_may_be_called_on_data_alone(local):
    def loss(w, x):
        return w * (np.unwrap(x).sum() + scipy.stats.skew(x[0]) + scipy.linalg.schur(x)[0].trace() + math.exp(x[0, 0]))

    assert local.grad(loss)(1.0, X) == pytest.approx(loss(1.0, X))


def test_a_missing_derivative_is_an_error_only_if_it_is_needed(client):
    def loss(shape, x):
        return scipy.special.gammainc(shape, x)

    assert client.grad(loss, 1)(1.0, 2.0) == pytest.approx(math.exp(-2))
    with pytest.raises(gradwire.UnsupportedError, match=r"no derivative of the incomplete gamma .*\n  at .*gammainc"):
        client.grad(loss)(1.0, 2.0)


@pytest.mark.parametrize("function", [np.linalg.inv, np.linalg.cholesky, gradwire.scipy.linalg.cholesky])
def test_a_singular_or_indefinite_matrix_is_a_linalg_error_too(client, function):
    with pytest.raises(np.linalg.LinAlgError) as caught:
        client.grad(lambda a: function(a).sum())(np.ones((2, 2)))
    assert isinstance(caught.value, gradwire.NotDifferentiableError)
