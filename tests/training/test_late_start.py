from itertools import count

import pytest
import torch
from transformers import Trainer, TrainerCallback

from hf_qat import QATConfig, QATTrainer, QuantizerPlugin, calibrate, load_packed
from hf_qat.errors import QATError
from hf_qat.integrations.transformers.load import load_trainable
from hf_qat.layers.trainable import trainable_layers
from hf_qat.training.arguments import CHECKPOINTING
from tests import tiny


class Watch(TrainerCallback):
    """Notes the first step that ran calibrated, and can do something after one step."""

    first = None

    def __init__(self, at=None, act=None):
        self.at, self.act = at, act

    def on_step_end(self, args, state, control, model, **context):
        if self.first is None and all(layer.calibrated for layer in trainable_layers(model).values()):
            self.first = state.global_step
        if state.global_step == self.at:
            self.act(control)


def trainer_for(model, folder, *callbacks, **changes):
    arguments = tiny.arguments(folder, **{"max_steps": 20, "logging_steps": 1, **changes})
    data = {"train_dataset": tiny.dataset(), "eval_dataset": tiny.dataset(seed=2)}
    return Trainer(model, arguments, **data, callbacks=list(callbacks))


def assert_saved_as_calibrated(model, folder):
    assert all(layer.calibrated and layer.stand_in is None for layer in trainable_layers(model).values())
    saved = load_packed(folder, dtype=torch.float32)
    torch.testing.assert_close(tiny.logits(saved), tiny.logits(model), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", {"embedding_bits": 4}), ("gpt2", {}), ("mixtral", {"grid": "nvfp4"})],
)
@pytest.mark.slow("mixtral")
def test_the_steps_of_a_fine_tune_are_those_of_the_float_twin(prepare, tmp_path, architecture, settings):
    model, watch = prepare(architecture, **settings), Watch()
    trainers = [
        trainer_for(model, tmp_path, QuantizerPlugin(256), watch),
        trainer_for(tiny.build(architecture), tmp_path),
    ]
    for trainer in trainers:
        for dropout in (each for each in trainer.model.modules() if isinstance(each, torch.nn.Dropout)):
            dropout.p = 0
        trainer.train()
    ours, twin = ([each["loss"] for each in trainer.state.log_history[:20]] for trainer in trainers)
    assert ours == pytest.approx(twin, abs=2e-3) and watch.first is None
    trainers[0].save_model(tmp_path / "out")
    assert_saved_as_calibrated(model, tmp_path / "out")


@pytest.mark.parametrize(
    ("plugin", "changes", "first"),
    [
        ({}, {"eval_strategy": "steps", "eval_steps": 5}, 6),
        ({}, {"save_strategy": "steps", "save_steps": 12}, 13),
        ({}, {"max_steps": 19}, 1),
        ({"calibration_start": 0}, {}, 1),
        ({"calibration_start": 3}, {"max_steps": 5}, 4),
    ],
)
def test_it_is_calibrated_before_anything_looks_at_it(prepare, tmp_path, plugin, changes, first):
    trainer = trainer_for(prepare(), tmp_path, QuantizerPlugin(256, **plugin), watch := Watch(), **changes)
    trainer.train()
    assert watch.first == first
    monitored = [each["step"] for each in trainer.state.log_history if "qat/snr_db" in each]
    assert monitored[0] in (first, first + 1)


def interrupt(control):
    raise KeyboardInterrupt


@pytest.mark.parametrize("then", ["save_model", "save_pretrained", "calibrate", "train"])
def test_an_interrupted_run_never_saves_an_uncalibrated_model(prepare, tmp_path, then):
    trainer = trainer_for(model := prepare(), tmp_path, QuantizerPlugin(256), watch := Watch(3, interrupt))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    watch.at = None
    if then == "calibrate":
        calibrate(model, tiny.batches(2))
    if then == "train":
        trainer.train()
    (trainer.save_model if then == "save_model" else model.save_pretrained)(tmp_path / "out")
    assert_saved_as_calibrated(model, tmp_path / "out")


def test_a_calibration_that_fails_is_still_due(prepare, tmp_path, monkeypatch):
    calls = count()

    def fail_in_the_second_block(block):
        if next(calls) == 1:
            raise torch.OutOfMemoryError

    monkeypatch.setattr("hf_qat.calibration.calibrate.fit_tensor_scales", fail_in_the_second_block)
    trainer = trainer_for(model := prepare(), tmp_path, QuantizerPlugin(256))
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    finished = model.model.layers[0].mlp.up_proj.quantized_matrix()
    trainer.save_model(tmp_path / "out")
    assert_saved_as_calibrated(model, tmp_path / "out")
    assert torch.equal(model.model.layers[0].mlp.up_proj.quantized_matrix(), finished)


@pytest.mark.parametrize("change", ["frozen weights", "a loss of its own"])
def test_other_runs_are_calibrated_first(prepare, tmp_path, change):
    trainer = trainer_for(model := prepare(), tmp_path, QuantizerPlugin(256), watch := Watch())
    if change == "frozen weights":
        model.model.layers[0].mlp.up_proj.latent.requires_grad_(False)
    else:
        trainer.compute_loss_func = lambda outputs, labels, num_items_in_batch: outputs.logits.square().mean()
    trainer.train()
    assert watch.first == 1


def test_a_run_that_stops_early_ends_calibrated(prepare, tmp_path):
    stop = Watch(3, lambda control: setattr(control, "should_training_stop", True))
    trainer_for(model := prepare(), tmp_path, QuantizerPlugin(256), stop).train()
    assert all(layer.calibrated for layer in trainable_layers(model).values())


@pytest.mark.parametrize("step", [10, 18])
def test_resuming_gives_the_weights_of_an_unbroken_run(prepare, tmp_path, step):
    def run(checkpoint):
        model = prepare()
        trainer_for(model, tmp_path, QuantizerPlugin(256), save_strategy="steps", save_steps=step).train(
            checkpoint
        )
        return model.state_dict()

    tiny.assert_same(run(None), run(str(tmp_path / f"checkpoint-{step}")))


@pytest.mark.parametrize(
    ("architecture", "settings", "changes"),
    [("llama-untied", {}, {}), ("llama", {"embedding_bits": 3}, {CHECKPOINTING: True})],
)
@pytest.mark.slow("changes1")
def test_it_ends_closer_to_the_float_twin_than_calibrating_that(
    prepare, tmp_path, architecture, settings, changes
):
    def tuned(model, *callbacks):
        arguments = tiny.arguments(tmp_path, max_steps=20, per_device_train_batch_size=8, **changes)
        data = [{"input_ids": row, "labels": row} for row in rows[:512]]
        Trainer(model, arguments, train_dataset=data, callbacks=list(callbacks)).train()
        return model

    rows = torch.tensor(
        [ids[:32] for ids in tiny.tokenizer()([each * 2 for each in tiny.sentences(576)]).input_ids]
    )
    ours = tuned(prepare(architecture, bits=3, **settings), QuantizerPlugin(8192))
    (twin := tuned(tiny.build(architecture))).save_pretrained(tmp_path / "twin")
    afterwards = load_trainable(str(tmp_path / "twin"), QATConfig(bits=3, **settings))
    calibrate(afterwards, rows[:512].split(8), 8192)
    assert tiny.kl(twin, ours, rows[512:]) < 0.95 * tiny.kl(twin, afterwards, rows[512:])


@pytest.mark.parametrize(("steps", "batches"), [(4, 10), (14, 14), (40, 30)])
def test_a_longer_run_is_distilled_for_longer_on_other_rows(prepare, tmp_path, monkeypatch, steps, batches):
    distilled, rows = [], torch.randint(100, (128, 16), generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr("hf_qat.training.self_distillation._descend", lambda _, kls: distilled.extend(kls))
    options = {"per_device_train_batch_size": 2, "train_sampling_strategy": "sequential"}
    data, plugin = [{"input_ids": row, "labels": row} for row in rows], QuantizerPlugin(320)
    plugin.calibration_start = steps
    arguments = tiny.arguments(tmp_path, max_steps=steps, **options)
    Trainer(prepare(), arguments, train_dataset=data, callbacks=[plugin]).train()
    seen = torch.cat([kl.args[2].inputs["input_ids"] for kl in distilled[::-1]])
    assert torch.equal(seen, rows[20 : 20 + 2 * batches])


def test_a_start_that_cannot_work_is_refused(prepare, tmp_path):
    with pytest.raises(QATError, match='needs train_mode="full"'):
        trainer_for(prepare(train_mode="lora"), tmp_path, QuantizerPlugin(calibration_start=0.5)).train()
    trainer = QATTrainer(prepare(), tiny.arguments(tmp_path), None, tiny.dataset())
    trainer.add_callback(QuantizerPlugin(calibration_start=0.5))
    with pytest.raises(QATError, match="has a teacher"):
        trainer.train()
