"""PyTorch's private API. Tracing needs some of it, so importing this module does not import PyTorch."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


def _torch() -> Any:
    return sys.modules["torch"]


def version_of(tensor: Any) -> int:
    """How often it has been edited in place."""
    return int(tensor._version)


def is_symbolic_zero(tensor: Any) -> bool:
    """Such a tensor has no memory behind it."""
    return bool(tensor._is_zerotensor())


def never_compile_alone(function: Callable[..., Any]) -> None:
    """`torch.compile` may still trace it as a part of its caller."""
    importlib.import_module("torch._dynamo.eval_frame").skip_code(function.__code__)


def outside_transforms() -> AbstractContextManager[None]:
    """Suspends those of `torch.func`."""
    return _torch()._C._DisableFuncTorch()  # type: ignore[no-any-return]


def unwrapped(tensor: Any) -> Any | None:
    """What the innermost transform of `torch.func` has wrapped, or None if no transform has wrapped the tensor."""
    functorch = _torch()._C._functorch
    return functorch.get_unwrapped(tensor) if functorch.is_functorch_wrapped_tensor(tensor) else None


def is_legacy_batched(tensor: Any) -> bool:
    """By the older vmap, which `is_grads_batched` and `jacobian(vectorize=True)` use."""
    return bool(_torch()._C._functorch.is_legacy_batchedtensor(tensor))


def legacy_stack(batched: Any) -> Any:
    """A plain tensor, with the batch as its first axis."""
    return _torch()._remove_batch_dim(batched, _legacy_level(), 1, 0)


def legacy_batched(stack: Any) -> Any:
    return _torch()._add_batch_dim(stack, 0, _legacy_level())


def _legacy_level() -> int:
    _torch()._C._vmapmode_increment_nesting()  # the only way to read the level is to change it
    return int(_torch()._C._vmapmode_decrement_nesting())
