"""A named node for each library routine, and for each way in which one is called."""

from collections.abc import Iterator

import numpy as np

from gradwire_graph.graph import Node
from gradwire_graph.ops.decompositions import Eigh, Svd
from gradwire_graph.ops.factorisations import CholeskyFactor, CholeskyInverse, Lu, LuInverse, LuSolve, Substitute
from gradwire_graph.ops.linalg import Qr
from gradwire_graph.ops.matrix_functions import Expm
from gradwire_graph.ops.sequences import Argsort, Cumprod, Cumsum, Fft, Irfft, Rfft
from gradwire_graph.ops.spectra import as_row
from gradwire_graph.reference import Routines
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array
from gradwire_server.backends.cuda.device import Device
from gradwire_server.backends.cuda.library.solves import narrowest_panel
from gradwire_server.backends.cuda.selfcheck.inputs import LARGE, LONG, Inputs
from gradwire_server.backends.cuda.sources import SWAPS_PER_RUN

_ORDER = 20  # too large for the compiler to unroll, so it calls the libraries
_SEGMENTED = 33_001  # a running total this long is cut into segments


def _lu_inverse(op: LuInverse, packed: Array, order: Array) -> Array:
    product = (np.tril(packed, -1) + np.eye(packed.shape[-1])) @ np.triu(packed)
    return np.linalg.inv(np.take_along_axis(product, order.argsort()[..., None], -2))


def _cholesky_inverse(op: CholeskyInverse, factor: Array) -> Array:
    return np.linalg.inv(factor @ factor.conj().swapaxes(-1, -2))


# LAPACK gives the right answers of the large inverses. The ops' own loops over rows would take seconds.
ON_HOST: Routines = {"lu_inverse": _lu_inverse, "cholesky_inverse": _cholesky_inverse}


def cases(inputs: Inputs, device: Device) -> Iterator[tuple[str, Node]]:
    yield from _factorisations(inputs)
    yield from _large_matrices(inputs, device)
    yield from _decompositions(inputs)
    yield from _transforms(inputs)
    yield from _sequences(inputs)


def _factorisations(inputs: Inputs) -> Iterator[tuple[str, Node]]:
    for count, kind in (1, "one matrix"), (3, "a batch"):
        array = inputs.well_conditioned(count, _ORDER, _ORDER)
        a, b = inputs.node(array[:, ::-1].copy()), inputs.node(inputs.random(count, _ORDER, _ORDER + 1))
        packed, order, sign, _ = Lu().results(a)
        factor, _ = CholeskyFactor().results(inputs.node(array @ array.conj().swapaxes(1, 2)))
        results = {
            "a product": a.mT @ b,
            "LU's sign": sign,
            "an inverse": LuInverse()(packed, order),
            "a solve": LuSolve(adjoint=False)(packed, order, b),
            "an adjoint solve": LuSolve(adjoint=True)(packed, order, b),
            "an inverse from Cholesky's factor": CholeskyInverse()(factor),
            "a triangular solve": Substitute(lower=True, adjoint=True, unit=False)(factor, b),
        }
        yield from ((f"{name} of {kind}", node) for name, node in results.items())
    yield "a product with a long sum", inputs.node(inputs.random(2, LONG)) @ inputs.node(inputs.random(LONG, _ORDER))
    for count, m, n in (9, 5, 3), (2, LARGE + 1, LARGE):
        q, r = Qr(complete=True).results(inputs.node(inputs.well_conditioned(count, m, n)))
        yield from ((f"Q of {m}×{n}", q), (f"R of {m}×{n}", r))


def _large_matrices(inputs: Inputs, device: Device) -> Iterator[tuple[str, Node]]:
    n = SWAPS_PER_RUN + 9
    shuffled = inputs.well_conditioned(1, n, n)[:, inputs.order(n)]
    yield "LU's order after many swaps", Lu().results(inputs.node(shuffled))[1]

    n = 2 * narrowest_panel(device)
    lower = np.tril(inputs.well_conditioned(1, n, n))
    packed = inputs.node((lower + lower.swapaxes(1, 2)) / 4)
    yield "an inverse by panels", LuInverse()(packed, inputs.node(inputs.order(n)[None]))
    yield "an inverse from Cholesky's factor by panels", CholeskyInverse()(inputs.node(lower))


def _decompositions(inputs: Inputs) -> Iterator[tuple[str, Node]]:
    """The vectors' signs are arbitrary, so they are checked by multiplying the factors together again."""
    for count, kind in (1, "one matrix"), (3, "a batch"):
        w, v = Eigh().results(inputs.node(inputs.random(count, 9, 9)))
        yield f"the eigenvalues of {kind}", w
        yield f"the eigenvectors of {kind}", (v * as_row(w.astype(v.dtype))) @ v.mH
        for m, n, complete in (9, 5, False), (5, 9, True):
            u, s, vh = Svd(complete).results(inputs.node(inputs.random(count, m, n)))
            yield f"the singular values of {kind} of {m}×{n}", s
            yield f"the singular vectors of {kind} of {m}×{n}", (u * as_row(s.astype(u.dtype))) @ vh.part(-2, 0, 5)
    yield "a function that the host computes", Expm()(inputs.node(inputs.random(3, 3) / 4))


def _transforms(inputs: Inputs) -> Iterator[tuple[str, Node]]:
    """A large prime takes cuFFT another way, an odd size needs an aligned copy, and four axes need two plans."""
    for dims in (131,), (2, 3, 5, 4):
        if inputs.dtype in dtypes.COMPLEX:
            x, half = (inputs.node(inputs.random(3, *dims[:-1], n)) for n in (dims[-1], dims[-1] // 2 + 1))
            yield f"an FFT of {dims}", Fft(dims, inverse=False)(x)
            yield f"an inverse FFT of {dims}", Fft(dims, inverse=True)(x)
            yield f"an inverse real FFT of {dims}", Irfft(dims)(half)
        else:
            yield f"a real FFT of {dims}", Rfft(dims)(inputs.node(inputs.random(3, *dims)))


def _sequences(inputs: Inputs) -> Iterator[tuple[str, Node]]:
    """The long rows have small whole numbers, so that NumPy's own totals do not drift."""
    signs = np.where(inputs.random(_SEGMENTED).real > 0, 1, -1).astype(inputs.dtype)
    huge = np.finfo(inputs.dtype).max / 2
    rows = {
        "short rows": inputs.random(3, 9),
        "a long row": signs,
        "a row with a zero before an overflow": np.array([1, 0, *[huge, -huge] * 40], inputs.dtype),
    }
    if inputs.dtype == dtypes.FLOAT32:  # one build serves every integer, and one sorts every dtype
        rows["integers"] = signs.astype(np.int16)
        for shape in (5, 9), (1, 3000):
            ties = np.round(inputs.random(*shape) * 4)
            ties[:, 1] = np.nan
            yield f"an argsort of {shape}", Argsort()(inputs.node(ties))
    for kind, array in rows.items():
        x = inputs.node(array)
        yield from ((f"cumsum of {kind}", Cumsum()(x)), (f"cumprod of {kind}", Cumprod()(x)))
