"""Fused kernels: optional fast paths for the formulas, compiled in the background on first use.

Shapes and parameters are run-time arguments. A kernel is compiled for a family and a dtype alone, so
the set that calls can ask for is small and fixed.
"""

import functools
import logging
import queue
import threading
from collections.abc import Callable

from gradwire_server.backends.cpu.kernels import masks, matrices, reductions
from gradwire_server.backends.cpu.kernels.base import Kernel, Recipe
from gradwire_server.ops.layout import MAX_FORMULA_ELEMENTS, Signature

__all__ = ["Kernel", "KernelCache", "recipe_for"]

_log = logging.getLogger(__name__)

_CHOOSERS: dict[str, Callable[[Signature], Recipe | None]] = {
    "inverse_grad": matrices.choose_inverse,
    "lu_unpack_grad": masks.choose_lu_unpack,
    "qr_grad": matrices.choose_qr,
    "cholesky_grad": matrices.choose_cholesky,
    "reduce_grad": reductions.choose,
    "fill_diagonal_grad": masks.choose_fill_diagonal,
}


@functools.lru_cache(maxsize=4096)
def recipe_for(signature: Signature) -> Recipe | None:
    choose = _CHOOSERS.get(signature.op)
    return choose(signature) if choose else None


class KernelCache:
    def __init__(self) -> None:
        self._kernels: dict[Recipe, Kernel | None] = {}
        self._wanted: queue.Queue[Recipe] = queue.Queue()
        self._lock = threading.Lock()
        threading.Thread(target=self._compile_wanted, name="numba", daemon=True).start()

    def ready_for(self, signature: Signature) -> Kernel | None:
        """The kernel for `signature`, if it has one that is compiled. If it is not compiled, it soon will be."""
        recipe = recipe_for(signature)
        if recipe is None:
            return None
        if kernel := self._kernels.get(recipe):
            return kernel
        with self._lock:
            if recipe not in self._kernels:
                self._kernels[recipe] = None
                self._wanted.put(recipe)
        if self._kernels[recipe] is None and signature.results[0].size > MAX_FORMULA_ELEMENTS:
            self.wait()
        return self._kernels[recipe]

    def wait(self) -> None:
        """Wait until every kernel that has been asked for is compiled."""
        self._wanted.join()

    def _compile_wanted(self) -> None:
        while True:
            recipe = self._wanted.get()
            try:
                self._kernels[recipe] = recipe.compile()
            except Exception:
                _log.exception("a kernel did not compile, so its formula goes on answering: %s", recipe)
            self._wanted.task_done()
