"""TRL's trainers."""

from importlib import import_module

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from tests import tiny
from tests.twin.observing import is_calibrated, is_saved_as_it_is, outcome, small
from tests.twin.table import SMALL, row

TEXTS = tiny.sentences(8)
PAIRS = [{"prompt": "Say: ", "chosen": text, "rejected": text[::-1]} for text in TEXTS]
PROMPTS = [{"prompt": text[:20]} for text in TEXTS]
CHATS = [{"prompt": [{"role": "user", "content": text[:20]}]} for text in TEXTS]
GENERATING = {"num_generations": 2, "max_completion_length": 4}


def make(side, name, model, rows, changes, package=trl, **options):
    quick = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 1e-6, "bf16": False}
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<end>"
    tokenizer.chat_template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% endfor %}"
    return getattr(package, f"{name}Trainer")(
        model=model,
        args=getattr(package, f"{name}Config")(str(side.folder), **quick, **quiet, **changes),
        train_dataset=Dataset.from_list(rows) if isinstance(rows, list) else rows,
        processing_class=tokenizer,
        callbacks=side.callbacks(),
        **options,
    )


def digits(completions, **columns):
    return [float(sum(map(ord, str(completion))) % 10) for completion in completions]


@row(
    cases={
        "packing": ("SFT", [{"text": text} for text in TEXTS], {"packing": True, "max_length": 64}),
        "padding_free": (
            "SFT",
            [{"text": text} for text in TEXTS],
            {"padding_free": True, "max_length": None},
        ),
        "dpo": ("DPO", PAIRS, {}),
        "kto": ("KTO", PAIRS, {}),
    }
)
def on_given_text(side, case):
    name, rows, changes = case
    trainer = make(side, name, small(side), rows, changes)
    trainer.train()
    return outcome(trainer), is_saved_as_it_is(side, trainer.model)


@row(modes=["full"], cases={"orpo": "ORPO", "cpo": "CPO"})
def on_pairs_under_other_names(side, name):
    package = import_module(f"trl.experimental.{name.lower()}")
    trainer = make(side, name, small(side), PAIRS, {"max_length": 64}, package)
    trainer.train()
    return outcome(trainer)


@row(
    cases={
        "grpo": ("GRPO", lambda: PROMPTS, {"beta": 0.1, "gradient_accumulation_steps": 2}),
        "grpo_on_a_stream_of_chats": ("GRPO", lambda: Dataset.from_list(CHATS).to_iterable_dataset(), {}),
        "rloo": ("RLOO", lambda: PROMPTS, {}),
    }
)
def on_its_own_completions(side, case):
    name, rows, changes = case
    asked = []

    def reward(prompts, completions, **columns):
        asked.append(prompts)
        return digits(completions)

    model = small(side)
    trainer = make(side, name, model, rows(), {**GENERATING, **changes}, reward_funcs=reward)
    norm = model.model.norm.weight.clone()
    trainer.train()
    return asked, is_calibrated(model), model.model.norm.weight.equal(norm), tiny.logits(model)


@row()
def distillation(side):
    model, teacher = small(side), tiny.build("llama", seed=1, **SMALL)
    make(side, "Distillation", model, PROMPTS, {"max_completion_length": 4}, teacher_model=teacher).train()
    return is_calibrated(model), tiny.logits(model)


def write_reward_model(folder, source):
    AutoModelForSequenceClassification.from_pretrained(source, num_labels=1).save_pretrained(folder)


@row()
def reward_model(side):
    folder = side.shared(write_reward_model, side.source("llama", torch.float32, **SMALL))
    model = AutoModelForSequenceClassification.from_pretrained(folder, **side.options())
    return make(side, "Reward", model, PAIRS, {}).train().training_loss, is_calibrated(model)
