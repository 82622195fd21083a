"""The matrix routines that compiled programs call on the CPU.

A routine takes the pool, its inputs, and then outputs for it to fill. Every array is a non-empty stack with one batch
axis, and is C-contiguous, except that the operands of `matmul` may have any strides. No routine changes an input, and
none warns or raises, whatever the values.

Most routines work in one of three ways. Many tiny matrices are handled all at once by NumPy (`tiny.py`), small ones go
to LAPACK one by one, and a large one is cut into blocks that the pool's threads share.
"""

from gradwire_server.backends.cpu.library.evaluation import evaluate, evaluation_workspace
from gradwire_server.backends.cpu.library.hermitian import cholesky, cholesky_inverse
from gradwire_server.backends.cpu.library.memory import workspace
from gradwire_server.backends.cpu.library.orthogonal import qr
from gradwire_server.backends.cpu.library.pivoted import lu, lu_inverse, lu_solve
from gradwire_server.backends.cpu.library.products import matmul
from gradwire_server.backends.cpu.library.triangular import substitute

__all__ = [
    "cholesky",
    "cholesky_inverse",
    "evaluate",
    "evaluation_workspace",
    "lu",
    "lu_inverse",
    "lu_solve",
    "matmul",
    "qr",
    "substitute",
    "workspace",
]
