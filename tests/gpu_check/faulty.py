"""Stages that go wrong in each way that a process can."""

import os
import signal
import time

from benchmarks.gpu_check.bench import Figure


def crashing(bench):
    return {
        "too large": lambda: [Figure("error", 2, 1)],
        "not a number": lambda: [Figure("error", float("nan"), 1)],
        "raises": lambda: 1 / 0,
        "empty": list,
        "sound": lambda: [Figure("error", 1, 1)],
        "crashes": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "after": lambda: [Figure("error", 0, 1)],
    }


def hanging(bench):
    time.sleep(3600)


def sound(bench):
    return {"time": lambda: [Figure("seconds", 3)]}
