"""What each device is fast at, and how much it holds."""

import ctypes
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import psutil
import torch

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def fastest_dtype(device: torch.device) -> torch.dtype:
    """The dtype for matrix products. Emulated bf16 is several times slower than fp32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        if capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"):
            return torch.bfloat16
    return torch.float32


def computing_in(
    dtype: torch.dtype, device: torch.device, cache: bool | None = None
) -> AbstractContextManager[object]:
    """Autocast to `dtype`. fp32 switches an enclosing autocast off."""
    if dtype == torch.float32:
        is_on = torch.is_autocast_enabled(device.type)
        return torch.autocast(device.type, enabled=False) if is_on else nullcontext()
    return torch.autocast(device.type, dtype=dtype, cache_enabled=cache)


def ambient_dtype(device: torch.device, otherwise: torch.dtype = torch.float32) -> torch.dtype:
    """The dtype of the enclosing autocast, if there is one."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else otherwise


def working_memory(device: torch.device) -> int:
    """The bytes that a cache may take where a larger one only buys speed."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 3
    return 2 << 30


def release_freed_memory() -> None:
    """glibc keeps the pages of freed tensors that lie between live ones, until it is asked for them."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def available_memory(device: torch.device) -> int:
    """The most that this process could hold, counting what it holds already."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    texts = [file.read_text().strip() for file in map(Path, _CONTAINER_LIMITS) if file.is_file()]
    limits = [int(text) for text in texts if text.isdecimal()]
    return min([psutil.virtual_memory().available + psutil.Process().memory_info().rss, *limits])
