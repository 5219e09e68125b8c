"""Gives a CPU run its cores back."""

import os

import psutil
import torch


def undo_launchers_thread_limit() -> None:
    """`accelerate launch` sets one thread, which suits a GPU. A limit that the user asked for stays."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or "ACCELERATE_USE_CPU" not in os.environ:
        return
    process = psutil.Process()
    try:
        launcher = psutil.Process(process.ppid())
        flags = " ".join(launcher.cmdline()).replace("-", "_")
        if "OMP_NUM_THREADS" in launcher.environ() or "num_cpu_threads_per_process" in flags:
            return
    except psutil.Error:
        return
    cores = psutil.cpu_count(logical=False) or 1
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else cores
    torch.set_num_threads(min(cores, allowed))
