"""The values of PyTorch's and Paddle's tensors, on any device. Neither library is imported here."""

import sys
from typing import Any

from gradwire_proto.dtypes import BFLOAT16, Array


def array_of_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return array_of_torch(tensor.detach().resolve_neg().view(torch.int16)).view(BFLOAT16)
    array: Array = tensor.numpy(force=True)
    return array


def array_of_paddle(tensor: Any) -> Array:
    array: Array = tensor.numpy()  # which gives the bits of bfloat16 as uint16
    return array.view(BFLOAT16) if tensor.dtype == sys.modules["paddle"].bfloat16 else array


def without_framework(value: Any) -> Any:
    """An array for a tensor of either library, and anything else as it is. NumPy can read JAX's arrays itself."""
    for library, array_of in ("torch", array_of_torch), ("paddle", array_of_paddle):
        if (module := sys.modules.get(library)) and isinstance(value, module.Tensor):
            return array_of(value)
    return value
