import pytest
import torch
from transformers import Trainer, TrainerCallback

from hf_qat import QATTrainer, QuantizerPlugin, calibrate, load_packed
from hf_qat.errors import QATError
from hf_qat.layers.trainable import trainable_layers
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
def test_nine_tenths_of_a_fine_tune_are_those_of_the_float_twin(prepare, tmp_path, architecture, settings):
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
    assert ours[:18] == pytest.approx(twin[:18], abs=2e-3) and ours[18] != pytest.approx(twin[18], abs=2e-3)
    assert watch.first == 19 and "qat/snr_db" in trainers[0].state.log_history[19]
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
    trainer_for(prepare(), tmp_path, QuantizerPlugin(256, **plugin), watch := Watch(), **changes).train()
    assert watch.first == first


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


def test_a_run_that_stops_early_ends_calibrated(prepare, tmp_path):
    stop = Watch(3, lambda control: setattr(control, "should_training_stop", True))
    trainer_for(model := prepare(), tmp_path, QuantizerPlugin(256), stop).train()
    assert all(layer.calibrated for layer in trainable_layers(model).values())


@pytest.mark.parametrize("step", [10, 18, 19])
def test_resuming_gives_the_weights_of_an_unbroken_run(prepare, tmp_path, step):
    def run(checkpoint):
        model = prepare()
        trainer_for(model, tmp_path, QuantizerPlugin(256), save_strategy="steps", save_steps=step).train(
            checkpoint
        )
        return model.state_dict()

    tiny.assert_same(run(None), run(str(tmp_path / f"checkpoint-{step}")))


def test_the_rates_go_back_to_their_peak_for_the_last_steps(prepare, tmp_path):
    trainer = trainer_for(prepare(), tmp_path, QuantizerPlugin(256))
    rates = []
    trainer.create_optimizer().register_step_pre_hook(
        lambda each, *_: rates.append(each.param_groups[0]["lr"])
    )
    trainer.train()
    assert rates[-3:] == pytest.approx([1.5e-4, 1e-3, 5e-4])


def test_a_start_that_cannot_work_is_refused(prepare, tmp_path):
    with pytest.raises(QATError, match='needs train_mode="full"'):
        trainer_for(prepare(train_mode="lora"), tmp_path, QuantizerPlugin(calibration_start=0.5)).train()
    trainer = QATTrainer(prepare(), tiny.arguments(tmp_path), None, tiny.dataset())
    trainer.add_callback(QuantizerPlugin(calibration_start=0.5))
    with pytest.raises(QATError, match="has a teacher"):
        trainer.train()
