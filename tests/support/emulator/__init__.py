"""The test device: runs the CUDA back end's own code, its .cu sources and its generated kernels on the CPU.

It is stricter than a GPU. Kernels run under ASan and UBSan, in two thread orders that must agree, and may touch only
the buffers that their arguments name. Copies take effect as late as a stream allows.
"""

from tests.support.emulator.device import EmulatedDevice
from tests.support.emulator.kernels import KernelFault

__all__ = ["EmulatedDevice", "KernelFault"]
