"""What the kernels may assume of a GPU, and how fast it is."""

from __future__ import annotations

from typing import NamedTuple

from ..._core.problem import Device

LAUNCH_SECONDS = 2e-6

# 16-bit matrix TFLOP/s of one multiprocessor, from the vendors' peak figures.
_NVIDIA_RATES = {(8, 0): 2.9, (9, 0): 6.0, (10, 0): 12.0, (10, 3): 12.0}
_AMD_RATES = {"gfx90a": 1.7, "gfx942": 4.3, "gfx950": 9.0}
_CONSUMER_RATE = 1.2


class Target(NamedTuple):
    backend: str  # Triton's name for it: "cuda" or "hip"
    architecture: int | str  # 89, or "gfx942"
    warp_size: int
    shared_bytes: int
    multiprocessors: int
    matrix_rate: float  # 16-bit FLOP/s of one multiprocessor
    bandwidth: float
    has_tma: bool = False  # and dependent launch, which came with it

    @property
    def is_radeon(self) -> bool:
        return self.backend == "hip" and self.warp_size == 32

    @property
    def is_rdna2_or_older(self) -> bool:
        """These Radeons have no matrix units."""
        return str(self.architecture).startswith("gfx10")

    @property
    def multiplies_from_registers(self) -> bool:
        """As Ampere, Ada and the GeForce Blackwells do. NVIDIA's others read factors from shared memory."""
        return isinstance(self.architecture, int) and self.architecture // 10 in (8, 12)


def target_of(device: Device) -> Target:
    common = device.shared_bytes, device.multiprocessors
    if device.kind == "hip":
        warp_size = 64 if device.architecture.startswith("gfx9") else 32
        rate = 1e12 * _AMD_RATES.get(device.architecture, _CONSUMER_RATE)
        return Target("hip", device.architecture, warp_size, *common, rate, device.bandwidth)
    major, minor = device.capability
    rate = 1e12 * _NVIDIA_RATES.get(device.capability, _CONSUMER_RATE)
    return Target("cuda", 10 * major + minor, 32, *common, rate, device.bandwidth, major in (9, 10))
