"""The arguments and methods of `Trainer`."""

from functools import partial

import torch
from torch import nn
from transformers import (
    AutoModelForSeq2SeqLM,
    EarlyStoppingCallback,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    Trainer,
)

from hf_qat import QATTrainer
from hf_qat.training.arguments import CHECKPOINTING
from tests import tiny
from tests.twin.observing import is_calibrated, is_saved_as_it_is, outcome, small, trained
from tests.twin.table import row

EVERY_STEP = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
HELD_OUT = {"eval_dataset": tiny.dataset(4, seed=2)}


@row(
    cases={
        "accumulation": {"gradient_accumulation_steps": 2, CHECKPOINTING: True, "logging_steps": 1},
        "noise_and_smoothing": {"neftune_noise_alpha": 0.01, "label_smoothing_factor": 0.1},
        "epochs": {"max_steps": -1, "num_train_epochs": 1.5, "dataloader_drop_last": True, "data_seed": 3},
        "by_length": {"train_sampling_strategy": "group_by_length", "include_num_input_tokens_seen": "all"},
        "bf16": {"bf16": True, "bf16_full_eval": True, "eval_on_start": True},
        "adafactor": {"optim": "adafactor", "warmup_steps": 1, "weight_decay": 0.1},
        "plateau": {"optim": "sgd", "lr_scheduler_type": "reduce_lr_on_plateau", **EVERY_STEP},
        "no_rate": {"learning_rate": 0.0},
    }
)
def arguments(side, changes):
    return trained(side.trainer(small(side), changes, **HELD_OUT))


@row()
def model_init_gives_each_run_a_fresh_model(side):
    trainer = side.trainer(None, model_init=lambda: small(side))
    first, model = trained(trainer), trainer.model
    trainer.train()
    return first, trainer.model is model, tiny.logits(trainer.model).equal(first["logits"])


@row()
def evaluating_before_and_training_twice(side):
    trainer = side.trainer(small(side), **HELD_OUT)
    loss, predicted = trainer.evaluate()["eval_loss"], trainer.predict(tiny.dataset(2)).predictions
    trainer.train()
    result = trained(trainer)
    trainer.save_model(side.folder / "out")
    return loss, torch.tensor(predicted), result, is_saved_as_it_is(side, trainer.model)


@row()
def own_optimizer_and_loss(side):
    def loss(outputs, labels, num_items_in_batch):
        return outputs.logits.square().mean()

    model = small(side)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-5, total_steps=10)
    return trained(side.trainer(model, optimizers=(optimizer, schedule), compute_loss_func=loss))


@row()
def best_model_and_early_stopping(side):
    scores = iter([1, 2, 0, 0])
    changes = {**EVERY_STEP, "max_steps": 9, "load_best_model_at_end": True, "metric_for_best_model": "score"}
    trainer = side.trainer(
        small(side),
        {**changes, "save_total_limit": 1},
        compute_metrics=lambda _: {"score": next(scores)},
        callbacks=[EarlyStoppingCallback()],
        **HELD_OUT,
    )
    result = trained(trainer)
    best = trainer.state.log_history[1]["eval_loss"]
    return (
        result,
        [each.name for each in side.folder.glob("checkpoint-*")],
        trainer.evaluate()["eval_loss"] == best,
    )


@row()
def resuming(side):
    changes = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-4}
    unbroken = trained(side.trainer(small(side), changes))
    trainer = side.trainer(small(side), {**changes, "restore_callback_states_from_checkpoint": True})
    trainer.train(str(side.folder / "checkpoint-2"))
    return unbroken, tiny.logits(trainer.model).equal(unbroken["logits"])


@row()
def finding_a_batch_size(side):
    def limit(module, args):
        if module.training and len(args[0]) > 3:
            raise RuntimeError("CUDA out of memory.")

    model = small(side)
    model.model.norm.register_forward_pre_hook(limit)
    return trained(side.trainer(model, {"auto_find_batch_size": True}))


@row()
def without_the_plugin(side):
    trainer = Trainer(
        small(side), side.arguments(eval_on_start=True), train_dataset=tiny.dataset(), **HELD_OUT
    )
    return trained(trainer)


class Classifier(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = backbone, nn.Linear(tiny.VOCABULARY, 2)

    def forward(self, input_ids, labels):
        logits = self.head(self.backbone(input_ids).logits[:, -1])
        return {"loss": nn.functional.cross_entropy(logits, labels[:, 0] % 2)}


@row(cases={"with_the_plugin": True, "without": False})
def inside_a_module_of_the_users(side, has_plugin):
    model, callbacks = Classifier(small(side)), side.callbacks() if has_plugin else None
    trainer = Trainer(
        model, side.arguments(gradient_accumulation_steps=2), None, tiny.dataset(), callbacks=callbacks
    )
    return trainer.train().training_loss, is_calibrated(model)


def write_t5(folder):
    config = T5Config(vocab_size=tiny.VOCABULARY, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=4)
    config.update({"dropout_rate": 0.0, "decoder_start_token_id": 0})
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)


@row()
def sequence_to_sequence(side):
    model = AutoModelForSeq2SeqLM.from_pretrained(side.shared(write_t5), **side.options())
    quick = {"max_steps": 2, "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    args = Seq2SeqTrainingArguments(side.folder, predict_with_generate=True, generation_max_length=4, **quick)
    trainer = Seq2SeqTrainer(model, args, train_dataset=tiny.dataset(), callbacks=side.callbacks())
    loss = trainer.train().training_loss
    return loss, is_calibrated(model), trainer.predict(tiny.dataset(2)).predictions.shape


@row()
def batches_that_only_the_subclass_understands(side):
    class OnPairs(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return model(inputs["left"], labels=inputs["right"]).loss

    data = [{"left": each, "right": each} for each in tiny.tokens(16)]
    trainer = side.trainer(small(side), {"remove_unused_columns": False}, OnPairs, train_dataset=data)
    trainer.train()
    return outcome(trainer)


@row(cases={"own_loss": 0.0, "half_distilled": 0.5})
def qat_trainer_methods(side, weight):
    kind = Trainer if side.mode is None else partial(QATTrainer, distill_weight=weight)
    trainer = side.trainer(small(side), {"gradient_accumulation_steps": 2}, kind, **HELD_OUT)
    share = 1 if side.mode is None else 1 - weight  # at 8 bits, the KL is next to nothing
    losses = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
    return [loss / share for loss in losses], torch.tensor(trainer.predict(tiny.dataset(2)).predictions)


@row(modes=["full"], refused="torch_compile=True")
def a_compiled_model(side):
    side.trainer(torch.compile(small(side), backend="eager"))
