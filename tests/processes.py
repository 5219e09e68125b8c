"""Real processes that start quickly: they are forked from a server that has done the imports."""

import gc
import multiprocessing
import os
import pickle
import socket
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch

_HAS_SERVER = "forkserver" in multiprocessing.get_all_start_methods()
CONTEXT = multiprocessing.get_context("forkserver" if _HAS_SERVER else "spawn")
if _HAS_SERVER:
    CONTEXT.set_forkserver_preload(["hf_qat.cli", "tests.tiny", "transformers.models.llama.modeling_llama"])


def start(world, function, *arguments, folder):
    """With the environment that torchrun gives. At a `world` of 1 there is no launcher."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    processes = []
    for rank in range(world):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, **meeting}
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **(place if world > 1 else {})}
        result = Path(folder, f"result-{rank}")
        processes.append(CONTEXT.Process(target=_main, args=(environment, result, function, arguments)))
        processes[-1].start()
    return processes


def run(world, function, *arguments):
    """What `function` returns on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        running = start(world, function, *arguments, folder=folder)
        try:
            while running:
                ended = wait([process.sentinel for process in running], timeout=300)
                assert ended, "The ranks hang."
                for process in [each for each in running if each.sentinel in ended]:
                    process.join()
                    running.remove(process)
                    if process.exitcode:
                        pytest.fail(f"A rank ended with {process.exitcode}: see its output.")
        finally:
            for process in running:
                process.kill()
        return [pickle.loads(Path(folder, f"result-{rank}").read_bytes()) for rank in range(world)]


def _main(environment, result, function, arguments):
    os.environ.update({name: str(value) for name, value in environment.items()}, OMP_NUM_THREADS="1")
    gc.freeze()
    torch.set_num_threads(1)
    result.write_bytes(pickle.dumps(function(*arguments)))
