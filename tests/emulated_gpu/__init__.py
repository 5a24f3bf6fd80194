"""A GPU and NCCL, emulated on the CPU, so that tests take the branches that a GPU run takes.

The fixture `emulated_gpu_pool` runs ranks on it, and `recording` gives a rank's log. It knows no
CUDA kernel, does not compile, and does not check the order between streams other than NCCL's.
"""

from tests.emulated_gpu.log import Event, recording
from tests.emulated_gpu.pool import EmulatedGpuPool
from tests.emulated_gpu.referee import NcclRuleBroken

__all__ = ["EmulatedGpuPool", "Event", "NcclRuleBroken", "recording"]
