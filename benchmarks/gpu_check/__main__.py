"""Checks the CUDA code against the CPU, then measures it. See docs/gpu.md."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from benchmarks.gpu_check.processes import run_stages
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.stages import STAGES


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    usual = [name for name, stage in STAGES.items() if stage.is_default]
    parser.add_argument("--only", nargs="+", choices=STAGES, default=usual, help="the stages to run")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu takes tiny sizes")
    parser.add_argument("--output", type=Path, default="outputs/gpu-check", help="a folder for the results")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many stages may run at once")
    parser.add_argument("--patience", type=float, default=1, help="a factor on every time limit")
    arguments = parser.parse_args(argv)
    if arguments.jobs < 1 or not 0 < arguments.patience <= 1000:
        parser.error("use --jobs of at least 1, and --patience above 0 and up to 1000")

    report = Report(arguments.output, _describe(arguments.device))
    stages = {name: stage for name, stage in STAGES.items() if name in arguments.only}
    with closing(run_stages(stages, arguments.device, arguments.jobs, arguments.patience)) as outcomes:
        for outcome in outcomes:
            report.add(outcome)
            print(outcome, flush=True)
    print(f"\n{report.markdown()}\nThe table, the JSON and the log are in {arguments.output}.")
    sys.exit(1 if report.failures else 0)


def _describe(device: str) -> str:
    try:
        import torch
    except ImportError:
        sys.exit("error: torch is not installed: run `make install` first.")
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: torch sees no CUDA GPU, so nothing was checked: use a GPU, or add --device cpu.")
    return f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stages are ended too
    main()
