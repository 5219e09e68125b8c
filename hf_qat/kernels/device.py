"""What each device is fast at, and how much it holds."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

RUNTIME_BYTES = 750_000_000
"""Python, torch and transformers, or a GPU's context and kernels."""
_CACHE_ON_A_CPU = 2 << 30
_limits: dict[str, int] = {}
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


@contextmanager
def in_full_precision(device: torch.device) -> Iterator[None]:
    """A context without autocast or TF32, for statistics and scores, whatever the user trains with."""
    products: Any = torch.backends.mkldnn.matmul if device.type == "cpu" else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    before, products.fp32_precision = products.fp32_precision, "ieee"
    try:
        with computing_in(torch.float32, device):
            yield
    finally:
        products.fp32_precision = "none"  # so that it follows the global setting again, if it did
        if products.fp32_precision != before:
            products.fp32_precision = before


def ambient_dtype(device: torch.device, otherwise: torch.dtype = torch.float32) -> torch.dtype:
    """The dtype of the enclosing autocast, if there is one."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else otherwise


def working_memory(device: torch.device, limit: int | None = None) -> int:
    """The bytes that a cache may take where a larger one only buys speed. `limit` is the process's."""
    if device.type == "cuda":
        return free_memory(device) // 3
    limit = limit or _limits.get(device.type)
    return min(_CACHE_ON_A_CPU, limit // 4) if limit else _CACHE_ON_A_CPU


def free_memory(device: torch.device) -> int:
    """What more this process could hold. What torch's allocator keeps for reuse counts as free."""
    held = (
        torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
    )
    return max(0, available_memory(device) - held)


@contextmanager
def limiting_memory(device: torch.device, limit: int | None) -> Iterator[None]:
    """Inside, caches are sized for a device of `limit` bytes, and CUDA's allocator stays within them."""
    with ExitStack() as undo:
        if limit is not None and device.type == "cuda":
            set_share = partial(torch.cuda.set_per_process_memory_fraction, device=device.index)
            undo.callback(set_share, torch.cuda.get_per_process_memory_fraction(device.index))
            set_share(min(1.0, (limit - RUNTIME_BYTES) / torch.cuda.mem_get_info(device)[1]))
        elif limit is not None:
            _limits[device.type] = limit
            undo.callback(_limits.clear)
        yield


def generator_for(device: torch.device, generator: torch.Generator) -> torch.Generator:
    """A generator that follows from this one. A GPU gets its own: it would wait for a CPU's numbers."""
    if device.type != "cuda":
        return generator
    return torch.Generator(device).manual_seed(int(torch.randint(1 << 62, (), generator=generator)))


def processes_on_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def release_freed_memory() -> None:
    """glibc keeps the pages of freed tensors that lie between live ones, until it is asked for them."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def reuse_freed_memory() -> None:
    """glibc gives a pass's pages back after each batch, until it has once freed a tensor of nearly 32 MiB."""
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def available_memory(device: torch.device) -> int:
    """The most that this process could hold, counting what it holds already."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        return min(free + torch.cuda.memory_reserved(device), allowed)
    texts = [file.read_text().strip() for file in map(Path, _CONTAINER_LIMITS) if file.is_file()]
    limits = [int(text) for text in texts if text.isdecimal()] + list(_limits.values())
    return min([psutil.virtual_memory().available + psutil.Process().memory_info().rss, *limits])
