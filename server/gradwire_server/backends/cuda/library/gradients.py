"""The gradients of inverses and of QR, for matrices that fit a block's shared memory (small_matrices.cu).

Each reads its inputs once, in one launch. Generated code does that only while a matrix fits a few threads' registers,
and past that it takes from 3 to 10 launches and moves 3 to 5 times the bytes.
"""

from collections.abc import Sequence

from gradwire_graph.graph import Op, infer
from gradwire_graph.ops.gradients import InverseGrad, QrGrad
from gradwire_graph.ops.linalg.qr import pivots_needed
from gradwire_proto.dtypes import COMPLEX, compute_dtype
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda.code import HandWritten
from gradwire_server.backends.cuda.device import Argument, Tensor
from gradwire_server.backends.cuda.geometry import SharedMatrices, ceil_div
from gradwire_server.backends.cuda.library.routine import Routine
from gradwire_server.backends.cuda.pointer import NULL, Pointer
from gradwire_server.backends.cuda.sources import Module
from gradwire_server.compiler.gradient_routines import GradientRoutine

# Up to these orders generated code is one launch too, and it fuses with the rest of a loss.
_UNROLLED_INVERSE, _UNROLLED_COMPLEX_INVERSE, _UNROLLED_QR = 8, 4, 4
# Past this order cuBLAS's register tiles beat a kernel that reads both operands from shared memory.
_MAX_INVERSE = 32


def has_routine(op: Op, specs: Sequence[Spec]) -> bool:
    return _shared_matrices(op, specs) is not None


def gradient(kernels: HandWritten, op: GradientRoutine, *specs: Spec) -> Routine:
    names = op.gradient.names
    inputs, result = specs[: len(names)], specs[len(names)]
    (count, m, n), dtype = result.shape, compute_dtype(*[spec.dtype for spec in inputs])
    fit, is_qr = _shared_matrices(op.gradient, inputs), isinstance(op.gradient, QrGrad)
    assert fit is not None
    parameters = ("q", "r", "q_grad", "r_grad") if is_qr else ("out", "out_grad")
    sizes = (m, n, pivots_needed((m, n), dtype)) if is_qr else (n,)

    def queue(*pointers: Pointer) -> None:
        given = {name: Tensor(each, spec.dtype) for name, each, spec in zip(names, pointers, specs, strict=False)}
        destination, *codes = pointers[len(names) :]
        arguments: list[Argument] = [given.get(name, Tensor(NULL, dtype)) for name in parameters]
        arguments += [Tensor(destination, result.dtype), *codes, count, fit.per_block, *sizes]
        function = kernels.function(Module("small_matrices.cu", dtype), op.gradient.name)
        kernels.device.launch(function, ceil_div(count, fit.per_block), arguments, fit.shared_bytes)

    return Routine([], queue)


def _shared_matrices(op: Op, inputs: Sequence[Spec]) -> SharedMatrices | None:
    """None if the op is left to its formula."""
    if not isinstance(op, InverseGrad | QrGrad):
        return None
    dtype, (m, n) = compute_dtype(*[spec.dtype for spec in inputs]), infer(op, *inputs)[0].shape[-2:]
    if isinstance(op, InverseGrad):
        unrolled = _UNROLLED_COMPLEX_INVERSE if dtype in COMPLEX else _UNROLLED_INVERSE
        return SharedMatrices.fit(dtype, *[(n, n)] * 3) if unrolled < n <= _MAX_INVERSE else None
    q, k = op.named(inputs)["q"], min(m, n)
    if q is None or q.shape[-1] != k or max(m, n) <= _UNROLLED_QR:  # the kernel takes only reduced factors
        return None
    return SharedMatrices.fit(dtype, *[(m, k), (k, n), (k, k)] * 2)
