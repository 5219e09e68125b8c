"""Tries the peers' settings on the first blocks of SmolLM2-135M, since each takes hours on all of them.

The score is the KL from those blocks in float, on eight of the recorded rows, which no peer is given.
torchao is left out: it trains on the language-model loss, which means nothing in a model that is cut short.
"""

import argparse
import tempfile
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.quality.cases import PEER_VARIANTS, SMOL, TOKENS, Case
from benchmarks.quality.runs import run_peer
from benchmarks.quality.scoring import mean_kl
from benchmarks.quality.text import recorded_rows
from hf_qat.recipe import as_command

_BLOCKS = 3


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality.tuning", description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="GLOB", help="such as '*/GPTQ/*'")
    globs = parser.parse_args().cases
    cases = [
        Case(peer, variant=each) for peer in ("AutoRound", "GPTQ") for each in ("", *PEER_VARIANTS[peer])
    ]
    rows = torch.from_numpy(recorded_rows(cases[0]).astype(np.int64))
    training, held_out = rows.tensor_split([TOKENS // rows.shape[1]])
    teacher = AutoModelForCausalLM.from_pretrained(SMOL, num_hidden_layers=_BLOCKS, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as scratch:
        for part in teacher, AutoTokenizer.from_pretrained(SMOL):
            part.save_pretrained(short := f"{scratch}/model")
        torch.save(training.clone(), Path(scratch, "rows.pt"))
        for case in (case for case in cases if any(fnmatchcase(case.name, glob) for glob in globs)):
            outcome = run_peer(replace(case, model=short), Path(scratch))
            kl = mean_kl(teacher, outcome.model, held_out.split(1))
            print(f"{case.name}: KL {kl:.4f} in {outcome.seconds:.0f} s", flush=True)


if __name__ == "__main__":
    with as_command():
        main()
