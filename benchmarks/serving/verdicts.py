"""Has vLLM load saved folders, in its own environment, and says what went wrong."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# The other kernels claim every scheme, and only compiling them on a GPU would show which they have.
_KERNELS = {"MarlinLinearKernel", "CutlassInt8LinearKernel", "MarlinExperts", "TritonWNA16Experts"}
_KERNELS |= {"MarlinNvFp4LinearKernel", "MarlinMxFp4LinearKernel"}
_QUIET = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}


def read_with_vllm(python: str, folders: Sequence[Path], log: Path) -> list[dict[str, Any]]:
    with log.open("w", encoding="utf-8") as file:
        command = [python, "-m", "vllm_reader", *map(str, folders)]
        done = subprocess.run(command, stdout=file, stderr=file, env={**os.environ, **_QUIET})
    if done.returncode:
        raise SystemExit(f"vLLM's environment failed: see {log}.")
    return [json.loads((folder / "verdict.json").read_text(encoding="utf-8")) for folder in folders]


def registered_classes(python: str) -> set[str]:
    program = "from vllm import ModelRegistry; print(*ModelRegistry.get_supported_archs())"
    done = subprocess.run([python, "-c", program], capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


def fault_of(verdict: dict[str, Any]) -> str | None:
    if "float_fault" in verdict:
        return f"not even in float: {verdict['float_fault']}"
    others = sorted(set(verdict.get("kernels", ())) - _KERNELS)
    return verdict["fault"] or (f"it depends on {others[0]}" if others else None)
