"""`python -m benchmarks.serving`: vLLM must load what target="vllm" approves, and fail on what it refuses."""

import argparse
import sys
import tempfile
from pathlib import Path

import transformers

from benchmarks.serving.cases import APPROVED, REFUSED, Case
from benchmarks.serving.saving import prepare, save_pair, save_source
from benchmarks.serving.sweep import sweep
from benchmarks.serving.verdicts import fault_of, read_with_vllm
from hf_qat.errors import QATError
from hf_qat.log import silenced
from hf_qat.targets.table import export
from tests import tiny

_CASES = {**APPROVED, **REFUSED}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("names", nargs="*", help="cases, or model types with --sweep; by default, all")
    parser.add_argument("--python", required=True, help="that of the environment with vLLM and the reader")
    parser.add_argument(
        "--sweep", action="store_true", help="try all architectures, and list those that load"
    )
    parser.add_argument("--log", type=Path, default=Path("outputs/vllm-check.log"), help="for vLLM's output")
    options = parser.parse_args()
    if unknown := [] if options.sweep else [name for name in options.names if name not in _CASES]:
        parser.error(f"{unknown[0]} is no case: use {', '.join(_CASES)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options.log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, silenced():
        run = sweep if options.sweep else check
        sys.exit(run(options.names, Path(scratch), options.python, options.log))


def check(names: list[str], scratch: Path, python: str, log: Path) -> bool:
    """Whether any case failed."""
    names, failures = names or list(_CASES), 0
    refusals = [_save(_CASES[name], scratch / name) for name in names]
    verdicts = read_with_vllm(python, [scratch / name for name in names], log)
    for name, refusal, verdict in zip(names, refusals, verdicts, strict=True):
        fault = fault_of(verdict)
        is_right = bool(refusal) == bool(fault) == (name in REFUSED) and "float_fault" not in verdict
        failures += not is_right
        outcome = fault or f"loads, with {' and '.join(verdict['kernels'])}"
        print(
            f"{'ok' if is_right else 'FAILED':7}{name:28}{'refused' if refusal else 'approved':10}{outcome}"
        )
    print(f"{len(names) - failures} of {len(names)} cases are right. vLLM's output is in {log}.")
    return failures > 0


def _save(case: Case, folder: Path) -> QATError | None:
    """Returns the target's refusal, if any. Such a model is saved all the same, to see what vLLM does."""
    original, refusal = tiny.build(case.architecture, **case.changes), None
    extras = save_source(original, folder, case.draft)
    try:
        model = prepare(original, folder, {**case.settings, "target": case.export or "vllm"})
    except QATError as error:
        model, refusal = prepare(original, folder, case.settings), error
    save_pair(original, model, folder, extras)
    if case.export:
        export((folder / "saved").rename(folder / "packed"), case.export, folder / "saved")
    return refusal


if __name__ == "__main__":
    main()
