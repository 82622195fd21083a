"""The test device: runs the CUDA back end's own code and .cu sources on the CPU.

It is stricter than a GPU. Kernels run under ASan and UBSan, in two thread orders that must agree.
Copies take effect as late as a stream allows. Arrays refuse whatever would sync or flush subnormals.
"""

from tests.support.emulator.device import EmulatedDevice
from tests.support.emulator.kernels import KernelFault

__all__ = ["EmulatedDevice", "KernelFault"]
