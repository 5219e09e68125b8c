"""Runs each group of measures, and writes its figures into docs/performance.md."""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.machine import describe_cpu
from benchmarks.pages import DOCS, write_tables
from benchmarks.speed import calibration, grids, inference, job_time, monitor, parallel, recipes, steps
from benchmarks.speed.measuring import DEVICE, Figure
from hf_qat.integrations.transformers.config import TRAIN_MODES

_RESULTS = Path(__file__).with_name("results.json")
GROUPS: dict[str, Callable[[], Iterator[Figure]]] = {
    "step": steps.step_figures,
    "step-fp32": steps.fp32_step_figures,
    "step-memory": steps.step_memory_figures,
    **{f"grids-{mode}": partial(grids.grid_figures, mode) for mode in TRAIN_MODES},
    "monitor": monitor.monitor_figures,
    "block": job_time.block_figures,
    "widths": job_time.width_figures,
    "calibration-ranks": job_time.rank_figures,
    "make-run": lambda: job_time.default_run_figures(_texts()),
    "autoround": lambda: job_time.peer_figures(_texts()),
    "360M": lambda: job_time.larger_model_figures(_texts()),
    "launches": calibration.launch_figures,
    "streaming": calibration.streaming_figures,
    "sampling": steps.sampling_figures,
    "decoding": inference.decoding_figures,
    "prompt": inference.prompt_figures,
    "packed-grids": grids.packed_figures,
    "packed-memory": inference.packed_memory_figures,
    **{mode: partial(recipes.large_recipe_figures, mode) for mode in TRAIN_MODES},
    **{shape: partial(recipes.few_blocks_figures, shape) for shape in recipes.SHAPES},
    "scaling": recipes.scaling_figures,
    "two-ranks": parallel.speedup_figures,
    "fsdp": partial(parallel.large_figures, "fsdp"),
    "2x2": partial(parallel.large_figures, "2x2"),
}


_SCORING = {"make-run", "autoround", "360M"}


@cache
def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS)
    parser.add_argument("--text", action="append", default=[], metavar="NAME=FILE", help="a text to score on")
    arguments = parser.parse_args()
    if not all("=" in text for text in arguments.text) or (
        _SCORING & {*(arguments.only or ())} and not arguments.text
    ):
        parser.error(f"{', '.join(sorted(_SCORING))} need --text NAME=FILE")
    arguments.only = arguments.only or [name for name in GROUPS if arguments.text or name not in _SCORING]
    return arguments


def _texts() -> tuple[str, ...]:
    return tuple(_arguments().text)


def main() -> None:
    machine = torch.cuda.get_device_name() if DEVICE.type == "cuda" else describe_cpu()
    for name in _arguments().only:
        figures = dict(GROUPS[name]())
        print(*(f"{measure}: {value}" for measure, value in figures.items()), sep="\n", flush=True)
        results = json.loads(_RESULTS.read_text()) if _RESULTS.exists() else {}
        results.setdefault(machine, {})[name] = figures
        _RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        write_tables(DOCS / "performance.md", _tables(results))


def _tables(results: dict[str, dict[str, dict[str, str]]]) -> str:
    missing = ", ".join(f"`{name}`" for name in GROUPS if all(name not in each for each in results.values()))
    return "\n".join(
        [*(_table(*each) for each in results.items()), *[f"Not run: {missing}.\n"] * bool(missing)]
    )


def _table(machine: str, groups: dict[str, dict[str, str]]) -> str:
    rows = [f"| {measure} | {value} |" for name in GROUPS for measure, value in groups.get(name, {}).items()]
    return "\n".join([f"### {machine}\n", "| Measure | Figure |", "|---|--:|", *rows]) + "\n"


if __name__ == "__main__":
    main()
