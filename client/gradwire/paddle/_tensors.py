"""The specs of Paddle's tensors, and tensors from NumPy's arrays."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from gradwire_proto.dtypes import BFLOAT16, Array
from gradwire_proto.spec import Spec


def spec_of(tensor: Tensor) -> Spec:
    return Spec(tensor.shape, str(tensor.dtype).removeprefix("paddle."))


def to_tensor(array: Array, place: Any) -> Tensor:
    # Paddle reads uint16 as the bits of bfloat16.
    return paddle.to_tensor(array.view(np.uint16) if array.dtype == BFLOAT16 else array, place=place)
