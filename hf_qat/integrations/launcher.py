"""Reads the flags of `accelerate launch`, which it does not pass on, and connects CPU processes."""

import argparse
import atexit
import gc
import os
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import yaml


def undo_launchers_thread_limit() -> None:
    """`accelerate launch` sets one thread, which suits a GPU. A limit that the user asked for stays."""
    flags, environment = _launch()
    if os.environ.get("OMP_NUM_THREADS") != "1" or flags is None:
        return
    if "OMP_NUM_THREADS" in environment or flags.num_cpu_threads_per_process:
        return
    process, cores = psutil.Process(), psutil.cpu_count(logical=False) or 1
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else cores
    torch.set_num_threads(max(1, min(cores, allowed) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def processes_asked_for() -> int:
    """The launcher's --num_processes. On a CPU it may silently start one process in place of several."""
    flags, _ = _launch()
    if flags is None:
        return 1
    if flags.num_processes is None and flags.config_file and Path(flags.config_file).is_file():
        return int(yaml.safe_load(Path(flags.config_file).read_bytes()).get("num_processes") or 1)
    return int(flags.num_processes or 1)


def connect_cpus(backend: str, timeout_seconds: float) -> None:
    """Starts the process group. `TrainingArguments` would do so too, but on CPUs it ignores its timeout."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(backend, timeout=timedelta(seconds=timeout_seconds))
        atexit.register(_disconnect)


def _disconnect() -> None:
    """A thread of gloo's that is still at work when the interpreter ends aborts the process."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    gc.collect()


def _launch() -> tuple[argparse.Namespace | None, dict[str, str]]:
    """The launcher's flags and environment, if it is this process's parent."""
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return None, {}
    try:
        parent = psutil.Process(os.getppid())
        words, environment = parent.cmdline(), parent.environ()
    except psutil.Error:
        return None, {}
    if not any("accelerate" in Path(word).name for word in words[:3]):
        return None, {}
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("num_processes", "num_cpu_threads_per_process", "config_file"):
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}")
    return parser.parse_known_args(words)[0], environment
