"""A vLLM platform that is an A100 wherever a kernel is chosen, and keeps its tensors on the CPU."""

import sys
from typing import Any

from vllm.platforms.cuda import CudaPlatformBase
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum


class AbsentGpu(CudaPlatformBase):
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        return DeviceCapability(8, 0)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "NVIDIA A100"

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 108

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    def is_cuda_alike(self) -> bool:
        """vLLM's `aux_stream` would open a CUDA stream, and does without one on other platforms."""
        return sys._getframe(1).f_code.co_name != "aux_stream"

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> type:
        """Whatever the size of the heads, so that tiny models can be built."""
        return MLAPrefillBackendEnum.FLASH_ATTN.get_class()

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, **options: Any) -> str:
        name = "TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"
        return AttentionBackendEnum[name].get_path()
