"""Runs in vLLM's environment, and knows nothing of hf_qat."""

import ctypes
import os
import subprocess
import sys
import tempfile


def platform() -> str:
    """vLLM's extensions link to the GPU's driver. No kernel is ever called, so an empty library will do."""
    with tempfile.NamedTemporaryFile(suffix=".so") as driver:
        flags = ["-shared", "-Wl,-soname,libcuda.so.1", "-x", "c", os.devnull, "-o", driver.name]
        subprocess.run(["cc", *flags], check=True)
        ctypes.CDLL(driver.name)
    sys.setdlopenflags(os.RTLD_LAZY)
    return "vllm_reader.absent_gpu.AbsentGpu"
