"""What the rows about training and editing share."""

import torch
from torch.utils.data import IterableDataset
from transformers import AutoModelForCausalLM

from hf_qat.layers.base import find_layers
from hf_qat.layers.trainable import TrainableLayer
from tests import tiny
from tests.twin.table import SMALL


class Once(IterableDataset):
    """Gives its rows once, as a generator does."""

    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        return self.rows


def small(side, architecture="llama", dtype=torch.float32, auto_class=AutoModelForCausalLM, **settings):
    folder = side.source(architecture, dtype, **SMALL)
    return auto_class.from_pretrained(folder, **side.options(**settings))


def is_calibrated(model):
    return all(layer.calibrated for layer in find_layers(model, TrainableLayer).values())


def is_saved_as_it_is(side, model):
    model.save_pretrained(side.folder / "saved")
    saved = AutoModelForCausalLM.from_pretrained(side.folder / "saved", dtype=torch.float32)
    return torch.allclose(tiny.logits(saved), tiny.logits(model), atol=1e-4)


def outcome(trainer):
    """The losses in the log, and the model that a trainer has left."""
    logs = trainer.state.log_history
    return {
        "steps": trainer.state.global_step,
        "losses": [
            entry[key] for entry in logs for key in ("loss", "eval_loss", "train_loss") if key in entry
        ],
        "logits": tiny.logits(trainer.model),
        "is calibrated": is_calibrated(trainer.model),
    }


def trained(trainer):
    """Trains, and gives the `outcome` with the tokens of each step."""
    seen, step = [], trainer.training_step

    def noting(model, inputs, *rest):
        seen.append(inputs["input_ids"].clone())
        return step(model, inputs, *rest)

    trainer.training_step = noting
    trainer.train()
    return {**outcome(trainer), "tokens": seen}
