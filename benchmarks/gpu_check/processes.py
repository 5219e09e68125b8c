"""Gives each stage a process and a time limit. After some errors, CUDA is of no more use to a process."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Mapping
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu_check.report import FAILED, NOT_RUN, Outcome, Row
from benchmarks.gpu_check.stages import Stage

RECORD_NAME = "record.jsonl"
"""A worker writes the names of its checks to it, and then a line of rows for each."""


def run_stages(
    stages: Mapping[str, Stage], device: str, jobs: int, patience: float
) -> Generator[Outcome, None, None]:
    """In the order in which they end."""
    for is_timed in False, True:
        waiting = [(name, stage) for name, stage in stages.items() if stage.is_timed == is_timed]
        at_once = 1 if is_timed else min(jobs, len(waiting))
        running: list[_Process] = []
        try:
            while waiting or running:
                if waiting and len(running) < at_once:
                    name, stage = waiting.pop(0)
                    running.append(_Process(name, stage, device, patience, neighbours=at_once))
                elif ended := next((each for each in running if each.is_over()), None):
                    outcome = ended.outcome()
                    running.remove(ended)
                    ended.close()
                    yield outcome
                else:
                    time.sleep(0.05)
        finally:
            for each in running:
                each.close()


class _Process:
    def __init__(self, name: str, stage: Stage, device: str, patience: float, neighbours: int) -> None:
        self._name, self._limit, self._start = name, stage.seconds * patience, time.monotonic()
        self._folder = folder = Path(tempfile.mkdtemp(prefix="hf_qat-gpu-check-"))
        environment = {
            "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // neighbours)),
            **os.environ,
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
            "HF_HUB_OFFLINE": "1",
            "USE_HUB_KERNELS": "0",  # transformers would fetch some for a GPU, and fail offline
            "HF_HOME": str(folder / "home"),
            "HF_QAT_CACHE": str(folder / "cache"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool takes longer to start than our kernels to compile
        }
        words = [device, str(folder), str(self._limit), stage.function, *stage.arguments]
        with (folder / "log.txt").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "benchmarks.gpu_check.worker", *words],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )

    def is_over(self) -> bool:
        return self._process.poll() is not None or time.monotonic() - self._start > self._limit

    def outcome(self) -> Outcome:
        status, record = self._process.poll(), self._folder / RECORD_NAME
        log = (self._folder / "log.txt").read_text(encoding="utf-8", errors="replace")
        whole_lines = record.read_text().split("\n")[:-1] if record.exists() else []
        checks, *finished = list(map(json.loads, whole_lines)) or [["start"]]
        rows = [Row(**row) for each in finished for row in each]
        if (unfinished := checks[len(finished) :]) or status != 0:
            last_words = log.strip().rpartition("\n")[2].strip()[:200]
            cause = f"Ended with status {status}: {last_words}"
            if status is None:
                cause = f"Killed at its limit of {self._limit:g} s, which --patience raises"
            rows.append(Row(unfinished[0] if unfinished else "exit", FAILED, cause))
            rows += [Row(check, NOT_RUN, "") for check in unfinished[1:]]
        return Outcome(self._name, time.monotonic() - self._start, rows, log)

    def close(self) -> None:
        """Also ends the compilers that it has started. One that is stuck in the driver is left behind."""
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait(2)
        shutil.rmtree(self._folder, ignore_errors=True)
