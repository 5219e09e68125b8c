"""A fine-tune through the plugin, against one in float that `calibrate` then quantizes."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from hf_qat import QATConfig, QuantizerPlugin, calibrate
from hf_qat.integrations.transformers.load import load_float
from hf_qat.recipe import as_command
from hf_qat.reporting.table import markdown_table

_VOCABULARY, _LENGTH, _BATCH, _STEPS, _SCORED_ROWS = 8192, 128, 8, 120, 256
_RATES, _BITS = (1.5e-5, 5e-5, 1.5e-4), (4, 3)
_FLOAT, _AFTERWARDS, _PLUGIN = "In float", "In float, then `calibrate`", "The plugin"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("model", help="with a head that is not tied, such as EleutherAI/pythia-14m")
    parser.add_argument("--train", type=Path, required=True, help="a text, part of which chooses the rates")
    parser.add_argument("--text", type=Path, required=True, help="the text to score on")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        start = Path(scratch, "start")
        rows, scored = _with_common_tokens(arguments.model, [arguments.train, arguments.text], start)
        is_held_out = torch.arange(len(rows)) >= len(rows) * 5 // 6  # so that no article is on both sides
        training, texts = rows[~is_held_out], [_spread(rows[is_held_out]), _spread(scored)]
        training = training[torch.randperm(len(training), generator=torch.Generator().manual_seed(0))]
        results: dict[tuple[str, int], list[tuple[float, ...]]] = {}

        def record(route: str, bits: int, rate: float, model: Any) -> None:
            model.save_pretrained(folder := Path(scratch, f"{len(route)}-{bits}-{rate}"))
            losses = [_loss(load_float(str(folder)), each) for each in texts]
            results.setdefault((route, bits), []).append((*losses, rate))
            print(route, bits, rate, *losses, flush=True)

        for rate in _RATES:
            tuned = _trained(load_float(str(start)), training, rate, scratch)
            tuned.save_pretrained(Path(scratch, "tuned"))
            record(_FLOAT, 32, rate, tuned)
            for bits in _BITS:
                calibrate(model := _for_qat(Path(scratch, "tuned"), bits), training.split(_BATCH))
                record(_AFTERWARDS, bits, rate, model)
                record(
                    _PLUGIN,
                    bits,
                    rate,
                    _trained(_for_qat(start, bits), training, rate, scratch, QuantizerPlugin()),
                )
    table = [["Route", "Bits", "Best rate", "Loss"]]
    for (route, bits), tried in results.items():
        _, loss, rate = min(tried)
        table.append([route, str(bits), f"{rate:g}", f"{loss:.4f}"])
    print(markdown_table(table))


def _with_common_tokens(name: str, files: list[Path], folder: Path) -> list[Tensor]:
    """Saves the model with the first file's commonest tokens alone, since its head would take most time.

    Returns the rows of each file, without the other tokens.
    """
    model, tokenizer = load_float(name), AutoTokenizer.from_pretrained(name)
    texts = [torch.tensor(tokenizer.encode(file.read_text(encoding="utf-8"))) for file in files]
    kept = texts[0].bincount().argsort(descending=True, stable=True)[:_VOCABULARY]
    new_ids = torch.full((model.config.vocab_size,), -1).index_put((kept,), torch.arange(_VOCABULARY))
    for table in model.get_input_embeddings(), model.get_output_embeddings():
        table.weight.data[:_VOCABULARY] = table.weight.data[kept]
    model.resize_token_embeddings(_VOCABULARY)
    model.save_pretrained(folder)
    return [(ids := new_ids[text])[ids >= 0].unfold(0, _LENGTH, _LENGTH) for text in texts]


def _spread(rows: Tensor) -> Tensor:
    return rows[torch.linspace(0, len(rows) - 1, min(len(rows), _SCORED_ROWS)).long()]


def _for_qat(folder: Path, bits: int) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=QATConfig(bits, group_size=64))


def _trained(model: Any, rows: Tensor, rate: float, folder: str, *callbacks: QuantizerPlugin) -> Any:
    sizes = {"max_steps": _STEPS, "per_device_train_batch_size": _BATCH}
    # In order, so that the plugin calibrates on the rows that `calibrate` is given.
    options = {"train_sampling_strategy": "sequential", "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(folder, learning_rate=rate, **sizes, **options)
    data = [{"input_ids": row, "labels": row} for row in rows]
    Trainer(model, arguments, train_dataset=data, callbacks=list(callbacks)).train()
    return model


@torch.no_grad()
def _loss(model: Any, rows: Tensor) -> float:
    return fmean(float(model(batch, labels=batch).loss) for batch in rows.split(4))


if __name__ == "__main__":
    with as_command():
        main()
