"""Losses over pandas, xarray, masked and integer data: the value is the local one, or the call is refused."""

import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gradwire
from gradwire._trace.dispatch.table import HANDLERS, numpy_function

pytestmark = pytest.mark.filterwarnings("ignore::gradwire.NonFiniteGradientWarning")
V, GAPS, M = np.array([1.0, 2, 4]), np.array([3, np.nan, 0.5]), np.array([[2.0, 1, 3], [0.5, 4, 1], [1, 2, 6]])
M_GAPS = np.where(M == 4, np.nan, M)
ABC, CAB, COLUMNS = list("abc"), list("cab"), list("uvw")
KINDS = {
    "pandas": [
        pd.Series(V),
        pd.Series(V, ABC),
        pd.Series(GAPS, ABC),
        pd.Series([5, 1, 2], CAB),
        pd.Series(V, [2, 0, 1]),
        pd.Series(V, COLUMNS, "float32"),
        pd.Series([1, None, 2], ABC, "Int64"),
        pd.DataFrame(M, ABC, COLUMNS),
        pd.DataFrame(M_GAPS, ABC, COLUMNS),
        pd.DataFrame(M, CAB, ABC),
        pd.DataFrame(M),
    ],
    "aligned pandas": [
        pd.Series(V, ABC),
        pd.Series(GAPS, ABC),
        pd.Series([5, 1, 2], ABC),
        pd.Series(V, ABC, "float32"),
        pd.DataFrame(M, ABC, ABC),
        pd.DataFrame(M_GAPS, ABC, ABC),
    ],
    "xarray": [
        xr.DataArray(V, dims="x"),
        xr.DataArray(GAPS, dims="y"),
        xr.DataArray(V, {"x": [0, 1, 2]}),
        xr.DataArray([5, 1, 2], {"x": [2, 1, 5]}),
        xr.DataArray(M, dims=("x", "y")),
        xr.DataArray(M_GAPS, dims=("y", "x")),
    ],
    "masked": [V, M, np.ma.masked_invalid(GAPS), np.ma.masked_greater(M, 3), np.ma.array(V)],
    "integer": [np.uint8([200, 3, 0]), np.int8([-128, 5, 127]), np.array([1, -1, 3]), V > 1, M.astype(np.uint16)],
}
COMBINATIONS = [
    lambda h, d, e: h * d,
    lambda h, d, e: d - h,
    lambda h, d, e: np.add(d, h),
    lambda h, d, e: h / (1 + d * d),
    lambda h, d, e: h * (d - e),
    lambda h, d, e: h * d + h * e,
    lambda h, d, e: h + 2**d / 8,
    lambda h, d, e: np.maximum(h, d),
    WHERE := lambda h, d, e: np.where(h > d, h, 1),
    lambda h, d, e: h * (h > d),
    lambda h, d, e: h @ d,
    lambda h, d, e: (h * d) @ e,
    lambda h, d, e: np.dot(d, h),
    CLIP := lambda h, d, e: np.clip(d, 0, h),
    lambda h, d, e: np.tanh(h * d) ** 2,
    lambda h, d, e: (h * d).T + h,
    lambda h, d, e: (h * d)[0] + h,
    lambda h, d, e: (h * d)[1:].sum() + h,
    lambda h, d, e: (h * d)[e > 1].sum() + h,
    lambda h, d, e: h * d - (h * d).mean(),
    lambda h, d, e: h + (h * d).sum(axis=0),
    lambda h, d, e: h + np.std(h * d, axis=0),
    CUMSUM := lambda h, d, e: (h * d).cumsum(),
    lambda h, d, e: (h * d).clip(1, 3),
]
REDUCTIONS = [
    *[lambda h, name=name: getattr(h, name)() for name in ("sum", "mean", "var", "std", "max", "prod")],
    *[np.sum, np.mean, np.var, np.min, np.nansum, np.median, np.linalg.norm],
]


def verdict(client, loss, *arguments):
    with warnings.catch_warnings(action="ignore"):
        try:
            right = float(loss(*arguments))
        except Exception:
            return "fails locally"
        try:
            value, _ = client.value_and_grad(loss)(*arguments)
        except (gradwire.GradwireError, ValueError):
            return "refused"
    return "agrees" if value == pytest.approx(right, rel=1e-5, abs=1e-9, nan_ok=True) else f"{value} for {right}"


def may_be_refused(kind, functions, arguments):
    """Every other loss that runs locally must run here too."""
    if kind == "masked":
        return any(map(np.ma.isMaskedArray, arguments))
    if kind == "xarray":  # these take the plain array out of a DataArray
        return bool({CLIP, WHERE, np.median, np.nansum, np.linalg.norm} & set(functions))
    if "pandas" in kind:
        labels = {tuple(axis) for each in arguments for axis in getattr(each, "axes", ())}
        is_nullable = any(str(getattr(each, "dtype", "")) in ("Int64", "Float64") for each in arguments)
        return len(labels) > 1 or is_nullable or CUMSUM in functions
    return False


@pytest.mark.parametrize("kind", KINDS)
def test_random_losses(local, kind):
    rng, agreed = np.random.default_rng(0), 0

    def pick(choices):
        return choices[rng.integers(len(choices))]

    for turn in range(250):
        functions = pick(COMBINATIONS), pick(COMBINATIONS), pick(REDUCTIONS)

        def loss(w, a, b, c, functions=functions):
            first, second, reduce = functions
            return np.sum(reduce(second(first(w, a, b), b, c)))

        arguments = [pick([0.7, V / 3, V / 3, KINDS[kind][0] / 3]), *[pick(KINDS[kind]) for _ in range(3)]]
        allowed = {"agrees", "fails locally", *["refused"] * may_be_refused(kind, functions, arguments)}
        found = verdict(local, loss, *arguments)
        assert found in allowed, (turn, functions, arguments)
        agreed += found == "agrees"
    assert agreed, "every loss failed locally or could be refused, so nothing was compared"


@pytest.mark.parametrize("data", [KINDS["pandas"][2], KINDS["pandas"][7], KINDS["xarray"][1], KINDS["xarray"][4]])
@pytest.mark.slow
def test_no_function_drops_labels_that_numpy_keeps(local, data):
    verdicts = {}
    # These have no one right value.
    for name in set(HANDLERS) - {"empty_like", "linalg.eig", "linalg.eigvals", "argpartition", "partition", "lexsort"}:
        function = numpy_function(name)
        for rest in [(), (1,), (1, 1), (data,)][: 1 if getattr(function, "nin", 0) == 1 or name == "fix" else 4]:

            def loss(w, function=function, rest=rest):
                result = function(w * data, *rest)
                sizes = abs(1.0 * (result[0] if isinstance(result, tuple | list) else result))
                return np.sum(sizes.var()) + np.sum(sizes * data.T)

            verdicts[name, len(rest)] = verdict(local, loss, 1.5)
    assert not {key: each for key, each in verdicts.items() if each not in ("fails locally", "refused", "agrees")}


X, Y = pd.Series(V, ABC), pd.Series(GAPS, ABC)
FRAME, FIELD = KINDS["pandas"][7], KINDS["xarray"][4]


def _adds_in_place(w):
    alias = total = w * X
    total += w
    return alias.var()


@pytest.mark.parametrize(
    "loss",
    [
        lambda w: ((w * X - X**2) ** 2).sum(),
        lambda w: (w * X).var() + (w * X).a,
        _adds_in_place,
        lambda w: np.mean((X * w - Y) ** 2),
        lambda w: np.linalg.norm(w * X - X**2),
        lambda w: np.dot(FRAME, w).sum() + w @ X,
        lambda w: ((w * FRAME).sum(axis=1) * X).std() + (w @ FRAME)["u"] + (FRAME * w).v.max(),
        lambda w: np.sum((w * X).to_numpy() * GAPS[0]) + (w * X).values[0],
        lambda w: ((w * FIELD).mean("y") * FIELD.T).var(),
        lambda w: np.linalg.norm(w * FIELD - FIELD.T),
        lambda w: (FIELD * w).isel(x=0).sum() + (w * KINDS["xarray"][1]).mean(),
    ],
)
def test_usual_losses_work(client, loss):
    value, gradient = client.value_and_grad(loss)(V)
    assert value == pytest.approx(float(loss(V)))
    slopes = [float(loss(V + 1e-6 * unit) - loss(V - 1e-6 * unit)) / 2e-6 for unit in np.eye(3)]
    np.testing.assert_allclose(gradient, slopes, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    "loss",
    [
        lambda w: ((w * X - X[CAB]) ** 2).sum(),
        lambda w: (FRAME @ w).sum(),
        lambda w: np.clip(w, X, None).var(),
        lambda w: w.clip(max=X).var(),
        lambda w: np.cumsum(w * X).sum(),
        lambda w: (w * X).rolling(2).sum().sum(),
        lambda w: gradwire.vmap(lambda x: x.var())(w * FRAME).sum(),
    ],
)
def test_a_refusal_says_to_use_to_numpy(local, loss):
    with pytest.raises(gradwire.UntraceableError, match=r"to_numpy\(\)\n  at .*test_labelled_data"):
        local.grad(loss)(V)


@pytest.mark.parametrize("data", [xr.Variable("x", GAPS), xr.Dataset({"v": ("x", V)}), pd.array([1.0, None, 2])])
def test_other_arrays_with_rules_of_their_own_are_refused(local, data):
    for call in (
        lambda: local.grad(lambda w: (w * data).sum())(V),
        lambda: local.grad(lambda w, d: (w * d).sum())(V, data),
    ):
        with pytest.raises(gradwire.GradwireError, match="rules of its own"):
            call()
