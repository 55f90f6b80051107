"""Makes the real vLLM believe that it has a Hopper GPU. Nothing can be launched on it."""

import sys
from unittest.mock import MagicMock

import torch
import vllm.model_executor.layers.fused_moe.fused_moe  # noqa: F401  (must load as it is on a CPU)
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


def pretend(device_name="NVIDIA H100 80GB HBM3"):
    class Hopper(Platform):
        _enum = PlatformEnum.CUDA
        device_type, dispatch_key = "cuda", "CUDA"
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
        get_device_name = classmethod(lambda cls, device_id=0: device_name)
        supports_fp8 = classmethod(lambda cls: True)

    current_platform.__class__ = Hopper
    torch.cuda.get_device_name = lambda *args: device_name
    sys.modules["vllm.vllm_flash_attn"] = MagicMock()  # It would load CUDA's libraries.
    from vllm.utils.platform_utils import get_device_name_as_file_name

    getattr(get_device_name_as_file_name, "cache_clear", lambda: None)()
