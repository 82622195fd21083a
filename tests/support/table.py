"""The table of `*_grad` calls. A call's one row drives its tests of conformance, derivatives, memory and adapters."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import gradwire
from gradwire import InvalidArgumentError, NotDifferentiableError, TooLargeError
from tests.support.samples import (
    REAL_ONLY,
    REDUCERS,
    cholesky_sample,
    det_sample,
    eigh_sample,
    fill_diagonal_sample,
    inverse_sample,
    lu_sample,
    lu_unpack_sample,
    qr_sample,
    reduce_sample,
    slogdet_sample,
    solve_sample,
    svd_sample,
)


class Bad(NamedTuple):
    arguments: dict
    words: str  # a pattern that the message must hold, after the op's name
    error: type = InvalidArgumentError


class Row(NamedTuple):
    # Given a batch's shape and two lengths, m and n, a sample of each form that the call can take.
    forms: Callable
    samples: list  # of shapes that are chosen to be awkward
    bad: list
    has_front_ends: bool = True  # whether the adapters and `gradwire load` offer it

    @property
    def typical(self):
        """One sample to stand for the op where all would take too long: the first of a few dozen elements."""
        return next(sample for sample in self.samples if 20 < math.prod(sample.shape) < 200)


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


_EYE = np.eye(2, dtype="f")
_SMALL_QR = [(1, 1), (4, 1), (1, 4), (5, 3), (4, 4), (3, 5), (2, 3, 6, 4), (150, 3, 3), (19, 8, 8), (2, 19, 19)]
_MEDIUM_QR = [(3, 140, 70), (2, 100, 100), (10, 70, 130)]
_LARGE_QR = [(400, 130), (300, 300), (270, 330)]
_ABSENT = [(), (0,), (1,)]
_QR_FORMS = [("reduced",), ("r",), ("reduced", (0,)), ("reduced", (1,))]
_EMPTY = [(0, 3, 3), (3, 0), (2, 0, 3)]
_SQUARE = [(1, 1), (4, 4), (2, 3, 5, 5), (40, 3, 3), (2, 70, 70), (300, 300), (0, 0), (0, 3, 3)]
_SYSTEMS = [
    ((), 1),
    ((), 4),
    ((4,), 4),
    ((2, 3), 5, 2),
    ((40,), 3, 3),
    ((2,), 70, 90),
    ((), 300, 200),
    ((), 3, 0),
    ((0,), 3, 2),
]
_BAD_SYSTEMS = [
    Bad({"a": ones(2, 3), "out": ones(2), "out_grad": ones(2)}, r"a has shape \(2, 3\); expected square"),
    Bad({"a": ones(2, 2), "out": ones(4, 2, 1), "out_grad": ones(4, 2, 1)}, r"out has shape \(4, 2, 1\); expected"),
    Bad({"a": ones(2, 2), "out": ones(), "out_grad": ones()}, r"out has shape \(\); expected"),
    Bad({"a": ones(2, 2), "out": ones(2, dtype="d"), "out_grad": ones(2)}, "out has dtype float64; expected float32"),
    Bad({"a": ones(2, 2), "out": ones(2), "out_grad": ones(2, 1)}, r"out_grad has shape \(2, 1\)"),
    Bad(
        {"a": 0 * ones(3, 2, 2), "out": ones(3, 2), "out_grad": ones(3, 2)},
        r"matrix \[0\] is singular",
        NotDifferentiableError,
    ),
]
_SLICES = [
    ((), None),
    ((7,), 0),
    ((3, 4), ()),
    ((5, 37), -1),
    ((37, 5), 0),
    ((3, 9, 70), 1, True),
    ((2, 3, 4, 5), (2, 0)),
    ((3, 1, 4), None, True),
    ((0, 3), 1),
    ((2, 700), 1),
    ((2, 40, 50), 1),
]

TABLE = {
    "inverse_grad": Row(
        lambda batch, m, n: [inverse_sample((*batch, n, n))],
        [inverse_sample(shape) for shape in [(1, 1), (3, 3), (2, 3, 4, 4), (37, 8, 8), (19, 11, 11), (3, 21, 21)]]
        + [inverse_sample(shape) for shape in [(3, 100, 100), (2, 260, 260), (0, 0), (0, 3, 3)]],
        [
            Bad({"out": ones(3), "out_grad": ones(3)}, r"out has shape \(3,\); expected a matrix"),
            Bad({"out": ones(2, 3), "out_grad": ones(2, 3)}, r"out has shape \(2, 3\); expected square"),
            Bad({"out": ones(2, 2), "out_grad": ones(4, 2, 2)}, r"out_grad has shape \(4, 2, 2\); expected \(2, 2\)"),
            Bad({"out": ones(2, 2, dtype=int), "out_grad": ones(2, 2)}, "out has dtype int64; cast it"),
            Bad({"out": ones(2, 2), "out_grad": ones(2, 2, dtype=bool)}, "out_grad has dtype bool; cast it"),
            Bad({"out": ones(2, 2), "out_grad": ones(2, 2, dtype="F")}, "out_grad .* no complex cotangent"),
            Bad({"out": ones(2, 2), "out_grad": None}, "out_grad is missing"),
        ],
    ),
    "lu_unpack_grad": Row(
        lambda batch, m, n: [lu_unpack_sample((*batch, m, n), each) for each in _ABSENT],
        [lu_unpack_sample(shape) for shape in [(1, 1), (4, 4), (5, 3), (3, 5), (2, 3, 6, 4), (70, 130), *_EMPTY]]
        + [lu_unpack_sample(*each) for each in itertools.product([(2, 5, 3), (2, 3, 5)], [(0,), (1,), (0, 1)])],
        [
            Bad({"l_grad": ones(3, 3), "u_grad": None}, "x is missing; without u_grad"),
            Bad({"l_grad": ones(3, 2), "u_grad": ones(2, 3)}, r"l_grad has shape \(3, 2\) and u_grad \(2, 3\)"),
            Bad({"l_grad": ones(2, 3, 3), "u_grad": ones(3, 3)}, r"l_grad has shape \(2, 3, 3\) and u_grad"),
            Bad({"l_grad": None, "u_grad": ones(3, 3), "x": ones(3, 4)}, r"u_grad .* expected \(3, 4\)"),
            Bad({"l_grad": ones(3, 3, dtype="D"), "u_grad": None, "x": ones(3, 3)}, "l_grad .* no complex"),
            Bad({"l_grad": ones(3, 3, dtype=int), "u_grad": ones(3, 3)}, "l_grad has dtype int64; cast it"),
            Bad({"l_grad": None, "u_grad": None, "x": gradwire.Spec((2**22, 2**22), "d")}, "x .*limit", TooLargeError),
        ],
    ),
    "qr_grad": Row(
        lambda batch, m, n: [qr_sample((*batch, m, n), *each) for each in [*_QR_FORMS, ("complete",)]],
        [qr_sample(*each) for each in itertools.product(_SMALL_QR + _EMPTY, ["reduced", "complete", "r"])]
        + [
            qr_sample(*each)
            for each in itertools.product([(2, 5, 3), (4, 4), (3, 5)], ["reduced", "complete"], [(0,), (1,), (0, 1)])
        ]
        + [qr_sample(shape, *variant) for shape in _MEDIUM_QR + _LARGE_QR for variant in _QR_FORMS]
        + [qr_sample((110, 90), "complete")],
        [
            Bad({"q": ones(4, 3), "r": ones(2, 3)}, r"q has shape \(4, 3\) and r \(2, 3\)"),
            Bad({"q": ones(4, 2), "r": ones(2, 3)}, r"q has shape \(4, 2\) and r \(2, 3\)"),
            Bad({"q": ones(2, 3, 3), "r": ones(3, 3)}, r"q has shape \(2, 3, 3\) and r"),
            Bad({"q": ones(3, 3, dtype="d"), "r": ones(3, 3)}, "q has dtype float64; expected float32"),
            Bad({"q": ones(4, 3), "r": ones(3, 3), "q_grad": ones(4, 4)}, r"q_grad .* expected \(4, 3\)"),
            Bad({"q": ones(4, 3), "r": ones(3, 3), "r_grad": ones(4, 3)}, r"r_grad .* expected \(3, 3\)"),
            Bad({"q": ones(4, 3), "r": ones(3, 3), "x": ones(3, 3)}, r"x .* expected \(4, 3\)"),
            Bad({"q": None, "r": ones(3, 3), "r_grad": ones(3, 3)}, "x is missing"),
            Bad({"q": None, "r": ones(3, 3), "q_grad": ones(3, 3), "x": ones(3, 3)}, "q_grad is given but q is"),
            Bad({"q": None, "r": ones(2, 3), "x": ones(4, 3)}, r"r has shape \(2, 3\); expected \(3, 3\)"),
        ],
    ),
    "reduce_grad": Row(
        lambda batch, m, n: [
            reduce_sample(kind, (*batch, m, n), axis) for kind in REDUCERS for axis in [(-2, -1), (-1, 0), -2]
        ],
        [reduce_sample(kind, *each) for kind, each in itertools.product(REDUCERS, _SLICES)]
        + [reduce_sample(kind, (3, 0), 1) for kind in REDUCERS if kind not in REAL_ONLY[:4]],
        [
            Bad({"kind": "sum", "x": ones(2, 3), "out_grad": ones(2), "axis": 2}, "axis 2 is out of range for x"),
            Bad({"kind": "sum", "x": ones(), "out_grad": ones(), "axis": 0}, "axis 0 is out of range for x"),
            Bad({"kind": "sum", "x": ones(2, 3), "out_grad": ones(2), "axis": (1, -1)}, "axis -1 is a duplicate"),
            Bad({"kind": "sum", "x": ones(2, 3), "out_grad": ones(3), "axis": 1}, r"out_grad .* \(2,\) or \(2, 1\)"),
            Bad({"kind": "amax", "x": ones(2, 0), "out_grad": ones(2), "axis": 1}, "x .* empty axis 1"),
            Bad({"kind": "amax", "x": ones(2, dtype="F"), "out_grad": ones(), "axis": 0}, "x .* real numbers only"),
            Bad({"kind": "mean", "x": ones(2, dtype=int), "out_grad": ones(), "axis": 0}, "x has dtype int64; cast"),
            Bad({"kind": "sum", "x": ones(2), "out_grad": ones(dtype="F"), "axis": 0}, "out_grad .* no complex"),
            Bad({"kind": "sum", "x": ones(2, dtype="i1"), "out_grad": np.array(300), "axis": 0}, "out_grad holds 300"),
            Bad({"kind": "sum", "x": ones(dtype="i1"), "out_grad": np.array(200, "u1"), "axis": ()}, "holds 200"),
            Bad({"kind": "sum", "x": ones(dtype="i4"), "out_grad": np.array(-np.inf, "e"), "axis": ()}, "holds -inf"),
            Bad({"kind": "sum", "x": ones(2, dtype="u8"), "out_grad": np.array(-1), "axis": 0}, "out_grad holds -1"),
            Bad({"kind": "sum", "x": ones(2, dtype=int), "out_grad": np.array(0.5), "axis": 0}, "out_grad holds 0.5"),
            *[
                Bad({"kind": "sum", "x": gradwire.Spec(shape, "f"), "out_grad": ones(), "axis": (0, 1)}, *rest)
                for shape, *rest in [
                    ((-7, 2), r"x has shape \(-7, 2\); dimensions cannot be negative"),
                    ((2**32, 2**32), "x .* too large", TooLargeError),
                    ((0, 2**62), "x .* too large", TooLargeError),
                    ((2**20, 2**22), "x .*--max-call-bytes", TooLargeError),
                    ((1,) * 33, "x has 33 dimensions", TooLargeError),
                ]
            ],
        ],
    ),
    "fill_diagonal_grad": Row(
        lambda batch, m, n: [
            fill_diagonal_sample((*batch, m, n), offset, offset < 0, len(batch)) for offset in (1, -1)
        ],
        [
            fill_diagonal_sample(*each)
            for each in itertools.product([(4, 4), (3, 5), (5, 3), (11, 3)], [0, 1, -1], [False, True])
        ]
        + [
            fill_diagonal_sample((1, 1)),
            fill_diagonal_sample((5, 1), wrap=True),
            fill_diagonal_sample((4, 4), offset=9),
            fill_diagonal_sample((3, 3, 3), wrap=True),
            fill_diagonal_sample((3, 3, 3, 3), offset=-1),
            fill_diagonal_sample((2, 3, 9, 4), offset=2, wrap=True, batch_dims=2),
            fill_diagonal_sample((2, 3, 3, 3), offset=1, batch_dims=1),
            fill_diagonal_sample((3, 301, 23), offset=-2, wrap=True, batch_dims=1),
            fill_diagonal_sample((0, 3), offset=1),
            fill_diagonal_sample((0, 3, 3), batch_dims=1),
        ],
        [
            Bad({"out_grad": ones(3)}, r"out_grad has shape \(3,\); expected at least 2"),
            Bad({"out_grad": ones(2, 3, 3)}, r"out_grad has shape \(2, 3, 3\); .*set batch_dims"),
            Bad({"out_grad": ones(3, 3), "batch_dims": 1}, "out_grad .* after batch_dims=1"),
            Bad({"out_grad": ones(3, 3), "batch_dims": -1}, "batch_dims is -1"),
        ],
    ),
    "solve_grad": Row(
        lambda batch, m, n: [solve_sample(batch, n, columns) for columns in (None, m)],
        [solve_sample(*each) for each in _SYSTEMS],
        _BAD_SYSTEMS,
    ),
    "solve_triangular_grad": Row(
        lambda batch, m, n: [solve_sample(batch, n, *each) for each in itertools.product([None, m], [False, True])],
        [solve_sample(*each, lower=lower) for each in _SYSTEMS for lower in (False, True)],
        _BAD_SYSTEMS,
    ),
    "cholesky_grad": Row(
        lambda batch, m, n: [cholesky_sample((*batch, n, n))],
        [cholesky_sample(shape) for shape in _SQUARE],
        [
            Bad({"out": ones(2, 3), "out_grad": ones(2, 3)}, r"out has shape \(2, 3\); expected square"),
            Bad({"out": ones(2, 2), "out_grad": ones(2, 2, dtype="F")}, "out_grad .* no complex cotangent"),
            Bad({"out": 0 * ones(2, 2), "out_grad": ones(2, 2)}, "not positive definite", NotDifferentiableError),
        ],
    ),
    "det_grad": Row(
        lambda batch, m, n: [det_sample((*batch, n, n))],
        # A determinant rounds once for each of its n pivots, so at 300 no method is within the tolerance of another.
        [det_sample(shape) for shape in _SQUARE if shape != (300, 300)],
        [
            Bad({"x": ones(3, 2, 2), "out_grad": ones(2)}, r"out_grad has shape \(2,\); expected \(3,\)"),
            Bad({"x": ones(2, 2, dtype=int), "out_grad": ones()}, "x has dtype int64; cast it"),
        ],
    ),
    "slogdet_grad": Row(
        lambda batch, m, n: [slogdet_sample((*batch, n, n), each) for each in _ABSENT],
        [slogdet_sample(shape) for shape in _SQUARE]
        + [slogdet_sample((2, 4, 4), each) for each in [(0,), (1,), (0, 1)]],
        [
            Bad({"x": ones(2, 2), "sign_grad": ones(1)}, r"sign_grad has shape \(1,\); expected \(\)"),
            Bad({"x": ones(2, 2), "logabsdet_grad": ones()}, "the matrix is singular", NotDifferentiableError),
        ],
    ),
    "eigh_grad": Row(
        lambda batch, m, n: [eigh_sample((*batch, n, n), each) for each in _ABSENT],
        [eigh_sample(shape) for shape in [(1, 1), (2, 3, 3, 3), (12, 12), (0, 3, 3)]]
        + [eigh_sample((2, 3, 3), each) for each in [(0,), (1,)]],
        [
            Bad({"w": ones(3), "v": ones(2, 2)}, r"w has shape \(3,\); expected \(2,\)"),
            Bad({"w": ones(2, dtype="F"), "v": ones(2, 2, dtype="F")}, "w has dtype complex64; expected float32"),
            Bad({"w": ones(2), "v": _EYE, "v_grad": np.triu(ones(2, 2))}, "which basis", NotDifferentiableError),
            Bad({"w": ones(2), "v": _EYE, "w_grad": ones(2), "v_grad": _EYE}, "uses both", NotDifferentiableError),
            Bad({"w": _EYE[0], "v": _EYE + 0j, "v_grad": 1j * _EYE}, "phases", NotDifferentiableError),
        ],
    ),
    "svd_grad": Row(
        lambda batch, m, n: [svd_sample((*batch, m, n), each) for each in _ABSENT],
        [svd_sample(shape) for shape in [(1, 1), (3, 2, 4, 2), (2, 5), (4, 4), (12, 9), (0, 3, 2)]]
        + [svd_sample((2, 3, 2), each) for each in [(0,), (1,), (2,), (0, 2)]],
        [
            Bad({"u": ones(3, 2), "s": ones(2), "vh": ones(3, 3)}, r"u has shape \(3, 2\) and vh \(3, 3\)"),
            Bad({"u": ones(3, 2), "s": ones(3), "vh": ones(2, 2)}, r"s has shape \(3,\); expected \(2,\)"),
            Bad({"u": _EYE, "s": ones(2), "vh": _EYE, "u_grad": np.triu(ones(2, 2))}, "basis", NotDifferentiableError),
        ],
    ),
    "lu_grad": Row(
        lambda batch, m, n: [lu_sample((*batch, m, n), each) for each in [(), (1,), (2,)]],
        [lu_sample(shape) for shape in [(1, 1), (1, 3), (3, 1), (2, 4, 4), (2, 5, 3), (3, 5), (30, 30), (0, 3, 3)]]
        + [lu_sample((2, 3, 3), each) for each in [(1,), (2,)]],
        [
            Bad({"p": _EYE, "l": ones(2, 2), "u": ones(3, 3)}, r"l has shape \(2, 2\) and u \(3, 3\)"),
            Bad({"p": ones(3, 3), "l": _EYE, "u": _EYE}, r"p has shape \(3, 3\); expected \(2, 2\)"),
            Bad({"p": _EYE, "l": _EYE, "u": 0 * _EYE, "l_grad": _EYE}, "is singular", NotDifferentiableError),
        ],
    ),
}


def each_sample():
    return [(op, sample) for op, row in TABLE.items() for sample in row.samples]
