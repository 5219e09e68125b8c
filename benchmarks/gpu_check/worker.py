"""Runs the checks of one stage, and records each as soon as it ends."""

import faulthandler
import gc
import json
import logging
import math
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.gpu_check.bench import Bench, Check, Figure
from benchmarks.gpu_check.processes import RECORD_NAME
from benchmarks.gpu_check.report import FAILED, MEASURED, PASSED, Row


def main(device: str, folder: str, seconds: str, function: str, *arguments: str) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.95 * float(seconds))  # shows in the log where a stage hangs
    checks = resolve_name(function)(Bench.on(device, Path(folder)), *arguments)
    gc.freeze()  # each collection would otherwise go through all that the libraries hold
    with Path(folder, RECORD_NAME).open("w", buffering=1) as record:
        record.write(json.dumps(list(checks)) + "\n")
        for name, check in checks.items():
            print(f"---- {name}")
            record.write(json.dumps(list(map(asdict, run_check(name, check)))) + "\n")


def run_check(name: str, check: Check) -> list[Row]:
    rows = []

    def fail_on_fallback(record: logging.LogRecord) -> bool:
        """The plain kernels would pass in the place of the fused ones."""
        if "cannot be compiled" in record.getMessage():
            rows.append(Row(name, FAILED, record.getMessage()))
        return True

    logging.getLogger("hf_qat").addFilter(fail_on_fallback)
    try:
        for figure in check():
            rows.append(_judged(name, figure))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        # Our commands print their error and exit.
        cause = error.__context__ or error if isinstance(error, SystemExit) else error
        first_line = str(cause).strip().partition("\n")[0][:200]
        rows.append(Row(name, FAILED, f"{type(cause).__name__}: {first_line}"))
    finally:
        logging.getLogger("hf_qat").removeFilter(fail_on_fallback)
    return rows or [Row(name, FAILED, "It gave no figure")]


def _judged(name: str, figure: Figure) -> Row:
    measure, value, limit = figure
    if not math.isfinite(value):
        return Row(name, FAILED, f"{measure}: {value}", None, limit)
    return Row(name, MEASURED if limit is None else PASSED if value <= limit else FAILED, *figure)


if __name__ == "__main__":
    main(*sys.argv[1:])
