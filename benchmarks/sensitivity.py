"""Estimated KL beside measured KL: `python -m benchmarks.sensitivity MODEL --train A --text B`.

One part of the model at a time is moved from a fine grid to a coarse one, and the whole model is calibrated.
"""

import argparse
import re
from collections import defaultdict

import torch
from transformers import AutoTokenizer

from hf_qat import QATConfig, calibrate
from hf_qat.calibration.batches import collect
from hf_qat.calibration.sensitivity import kl_of_schemes
from hf_qat.evaluation.measure import Measure
from hf_qat.evaluation.scoring import Reference
from hf_qat.grids.scheme import NAMED_GRIDS, Scheme
from hf_qat.integrations.transformers.load import load_float, load_trainable
from hf_qat.layers.trainable import trainable_layers


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sensitivity", description=__doc__)
    parser.add_argument("model", help="one whose head is not tied")
    parser.add_argument("--train", required=True, help="a text to calibrate on")
    parser.add_argument("--text", required=True, help="another text, to score on")
    parser.add_argument("--windows", type=int, default=16, help="to calibrate on")
    parser.add_argument("--grids", nargs=2, default=["q8_0", "iq4_nl"], choices=NAMED_GRIDS)
    given = parser.parse_args()
    fine, coarse = (Scheme(NAMED_GRIDS[name]) for name in given.grids)
    tokenizer, teacher = AutoTokenizer.from_pretrained(given.model), load_float(given.model)
    (text,) = Measure(tokenizer, [teacher], windows=given.windows).read([given.train])
    batches = torch.stack([torch.from_numpy(each.ids).long() for each in text.all_sequences()]).split(2)
    reference = Reference(teacher, Measure(tokenizer, [teacher], windows=8).read([given.text]))

    model = load_trainable(given.model, QATConfig(embedding_bits=8)).eval()
    layers = trainable_layers(model)
    estimates = kl_of_schemes(
        model, dict.fromkeys(layers.values(), (fine, coarse)), collect(model, batches, 8192)
    )

    def measured(moved: list[str]) -> float:
        overrides = {name: (coarse if name in moved else fine).grid.as_override() for name in layers}
        student = load_trainable(given.model, QATConfig(embedding_bits=8, overrides=overrides))
        calibrate(student, batches)
        return reference.score(student.eval())[0].kl

    parts = defaultdict(list)
    for name in layers:
        parts[re.sub(r".*\.\d+\.", "", name)].append(name)
    for name in layers:
        if block := re.search(r"\.(\d+)\.", name):
            parts[f"block {block[1]}"].append(name)
    floor = measured([])
    print(f"| Part in {coarse} | Estimated KL | Measured | Ratio |\n|---|--:|--:|--:|")
    for part, names in (parts | {"all": list(layers)}).items():
        estimate = sum(estimates[layers[name]][coarse] - estimates[layers[name]][fine] for name in names)
        actual = measured(names) - floor
        print(f"| {part} | {estimate:.4f} | {actual:.4f} | {actual / estimate:.2f} |", flush=True)


if __name__ == "__main__":
    main()
