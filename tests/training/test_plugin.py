import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from hf_qat import QATTrainer, QuantizerPlugin, load_packed
from hf_qat.errors import QATError
from hf_qat.layers.trainable import trainable_layers
from hf_qat.training.rates import scales_share
from tests import tiny
from tests.tiny import assert_same


def trainer_for(model, folder, kind="plugin", plugin=None, **changes):
    callbacks = [plugin or QuantizerPlugin(256)] if kind != "bare" else []
    return (QATTrainer if kind == "distilling" else Trainer)(
        model,
        tiny.arguments(folder, **changes),
        train_dataset=tiny.dataset(),
        eval_dataset=tiny.dataset(seed=2),
        callbacks=callbacks,
    )


@pytest.mark.parametrize("callbacks", [[QuantizerPlugin], []], ids=["plugin", "bare"])
def test_training_starts_from_a_calibrated_model(callbacks, prepare, tmp_path):
    model = prepare()
    rounded = tiny.kl(tiny.build("llama"), model)
    arguments = tiny.arguments(tmp_path, max_steps=1, learning_rate=1e-9)
    Trainer(model, arguments, train_dataset=tiny.dataset(64, 32), callbacks=callbacks).train()
    assert tiny.kl(tiny.build("llama"), model) < 0.8 * rounded


@pytest.mark.parametrize("start", [0, None])
def test_a_short_fine_tune_with_default_arguments_moves_as_far_as_in_float(prepare, tmp_path, start):

    def rows(count, seed):
        texts = [f"{text} {text}" for text in tiny.sentences(count, seed)]
        return torch.tensor([ids[:32] for ids in tiny.tokenizer()(texts).input_ids])

    ours, twin, data = prepare(), tiny.build("llama"), [{"input_ids": r, "labels": r} for r in rows(64, 0)]
    for model, callbacks in (ours, [QuantizerPlugin(calibration_start=start)]), (twin, []):
        arguments = TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, save_strategy="no")
        Trainer(model, arguments, train_dataset=data, callbacks=callbacks).train()
    moved, in_float = (tiny.kl(tiny.build("llama"), model, rows(16, 1)) for model in (ours, twin))
    assert moved == pytest.approx(in_float, rel=0.1)


def test_scales_learn_in_the_place_of_codes_that_cannot_move(prepare):
    layers = list(trainable_layers(prepare()).values())
    rates = [(layer, 5e-5) for layer in layers]
    assert scales_share(rates, 24) < 0.05
    for layer in layers:  # as far from the edges as can be
        layer.matrix.copy_(layer.quantized_matrix())
    assert scales_share(rates, 24) == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("kind", "steps", "learning_rate", "expected"),
    [
        ("plugin", 10, 1e-2, 8e-3),
        ("plugin", 250, 1e-2, 1e-3),
        ("plugin", 1000, 1e-2, 5e-4),
        ("distilling", 10, 1e-7, 5e-4),
    ],
)
def test_the_scales_rate_is_limited_by_the_length_of_the_run(
    kind, steps, learning_rate, expected, prepare, tmp_path
):
    class StopAtOnce(TrainerCallback):
        def on_step_end(self, args, state, control, **context):
            control.should_training_stop = True

    model = prepare()
    plugin = QuantizerPlugin(256, calibration_start=0)
    trainer = trainer_for(model, tmp_path, kind, plugin, max_steps=steps, learning_rate=learning_rate)
    trainer.add_callback(StopAtOnce())
    trainer.train()
    # Adam's first update is as large as its rate.
    moved = max(layer.scale_log_gain.abs().max().item() for layer in trainable_layers(model).values())
    assert moved == pytest.approx(expected, rel=0.02)


def test_the_scales_learn_as_in_a_parameter_group_of_their_own(prepare, tmp_path):
    ours, reference = prepare(), prepare()
    trainer_for(ours, tmp_path, plugin=QuantizerPlugin(0, 0.01), weight_decay=0.0).train()
    gains = [layer.scale_log_gain for layer in trainable_layers(reference).values()]
    rest = [p for p in reference.parameters() if p.requires_grad and all(p is not gain for gain in gains)]
    optimizer = torch.optim.AdamW([{"params": rest}, {"params": gains, "lr": 0.01}], 1e-3, weight_decay=0)
    # By default, the plugin leaves such a group as it is.
    given = {"optimizers": (optimizer, None), "callbacks": [QuantizerPlugin(0)]}
    Trainer(reference, tiny.arguments(tmp_path), train_dataset=tiny.dataset(), **given).train()
    torch.testing.assert_close(ours.state_dict(), reference.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", ["plugin", "bare", "distilling"])
def test_resuming_gives_the_weights_of_an_unbroken_run(architecture, kind, prepare, tmp_path):
    def run(checkpoint):
        model = prepare(architecture, torch.bfloat16, embedding_bits=4, symmetric=False)
        trainer_for(model, tmp_path, kind, max_steps=6, save_strategy="steps", save_steps=3).train(checkpoint)
        return model.state_dict()

    assert_same(run(None), run(str(tmp_path / "checkpoint-3")))


def test_the_best_checkpoint_is_the_one_packed(prepare, tmp_path):
    model = prepare()
    schedule = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    trainer = trainer_for(
        model, tmp_path, max_steps=8, load_best_model_at_end=True, metric_for_best_model="score", **schedule
    )
    scores = iter([1, 3, 2, 0])
    trainer.compute_metrics = lambda _: {"score": next(scores)}
    trainer.train()
    trainer.save_model(tmp_path / "out")
    assert trainer.state.best_model_checkpoint.endswith("-4")
    assert_same(
        tiny.logits(load_packed(tmp_path / "out")),
        tiny.logits(load_packed(trainer.state.best_model_checkpoint)),
    )
    assert not torch.equal(
        tiny.logits(load_packed(tmp_path / "out")), tiny.logits(load_packed(tmp_path / "checkpoint-8"))
    )


def test_resuming_from_the_wrong_weights_raises(prepare, tmp_path):
    trainer = trainer_for(prepare("gpt2"), tmp_path, save_strategy="steps", save_steps=2)
    trainer.train()
    with pytest.raises(QATError, match="bits=4"):
        trainer_for(prepare("gpt2", bits=3), tmp_path).train(str(tmp_path / "checkpoint-2"))
    trainer.save_model(tmp_path / "out")
    trainer.state.save_to_json(tmp_path / "out/trainer_state.json")
    with pytest.raises(QATError, match="not a QAT checkpoint"):
        trainer_for(prepare("gpt2"), tmp_path).train(str(tmp_path / "out"))


def test_two_plugins_do_not_both_act(prepare, tmp_path):
    trainer, own = QATTrainer(prepare(), tiny.arguments(tmp_path), None, tiny.dataset()), QuantizerPlugin(0)
    trainer.add_callback(own)
    assert [each for each in trainer.callback_handler.callbacks if isinstance(each, QuantizerPlugin)] == [own]
    trainer.add_callback(QuantizerPlugin)
    with pytest.raises(QATError, match="two QuantizerPlugins"):
        trainer.train()


@pytest.mark.parametrize("grid", ["int", "nvfp4"])
def test_a_rate_for_scales_that_cannot_learn_is_warned_of(grid, prepare, tmp_path, caplog):
    trainer_for(prepare(grid=grid), tmp_path, plugin=QuantizerPlugin(0, 0.01), max_steps=1).train()
    assert ("scale_learning_rate has no effect" in caplog.text) == (grid == "nvfp4")


def test_a_float_model_is_refused(tmp_path):
    with pytest.raises(QATError, match="quantization_config=QATConfig"):
        trainer_for(tiny.build("llama"), tmp_path)


@pytest.mark.parametrize(("name", "value"), [("use_vllm", True), ("optim", "galore_adamw")])
def test_settings_that_would_bypass_the_grid_are_refused(name, value, prepare, tmp_path):
    arguments = tiny.arguments(tmp_path)
    setattr(arguments, name, value)
    with pytest.raises(QATError, match=name):
        Trainer(prepare(), arguments, callbacks=[QuantizerPlugin()])


@pytest.mark.parametrize("kind", ["plugin", "bare", "distilling"])
def test_a_host_with_several_gpus_trains_on_one_and_says_so(kind, prepare, tmp_path, monkeypatch, caplog):
    arguments = tiny.arguments(tmp_path, max_steps=1)
    arguments._n_gpu = 4
    monkeypatch.setattr(tiny, "arguments", lambda _: arguments)
    trainer = trainer_for(prepare(), tmp_path, kind)
    trainer.train()
    assert caplog.text.count("first GPU alone") == 1 and trainer.model_wrapped is trainer.model
    assert (
        len(next(iter(trainer.get_train_dataloader()))["input_ids"]) == arguments.per_device_train_batch_size
    )
