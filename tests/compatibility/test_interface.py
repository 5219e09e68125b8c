"""Names, parameters and flags that were released. Lines may be added here, but none removed or changed."""

import inspect

import pytest

import hf_qat
from hf_qat import metrics, recipe
from hf_qat.cli import main

SIGNATURES = {
    "QATConfig": "bits=4 group_size='auto' symmetric=True embedding_bits=None modules_to_not_convert=None "
    "overrides=None train_mode='full' lora_rank=32 conv_bits=None activations=None observer='mse' "
    "target=None",
    "QuantizerPlugin": "calibration_tokens=32768 scale_learning_rate=None reconstruction_passes=1 "
    "fake_quant_start=0 observer_freeze=0.5",
    "QATTrainer": "*args teacher=None distill_weight=1.0 **kwargs",
    "calibrate": "model batches max_tokens=32768 reconstruction_passes=1",
    "load_packed": "name_or_path **options",
}
RECIPE_FLAGS = """model_name_or_path output_dir config train_file dataset_name dataset_config_name
dataset_split streaming text_column prompt_column completion_column encoding delimiter literal_quotes
eval_file train_tokens
max_minutes max_size max_length objective teacher scale_learning_rate max_perplexity max_kl pipeline_stages
overwrite_output_dir push_to_hub hub_model_id bits group_size symmetric embedding_bits modules_to_not_convert
overrides train_mode lora_rank conv_bits activations observer target"""
SCORING_FLAGS = "reference text text_column encoding windows max_length"
FLAGS = {
    **dict.fromkeys(["train", "plan", "data"], RECIPE_FLAGS),
    "inspect": SCORING_FLAGS,
    "eval": f"{SCORING_FLAGS} json stride",
    "export": "target output",
    "compare": "help",
}


def test_every_exported_name_is_recorded_here():
    assert sorted(hf_qat.__all__) == sorted(SIGNATURES)
    assert {"BaselineJob", "Job", "as_command", "parse_settings"} <= set(recipe.__all__)
    assert {"KL", "Perplexity", "Top1Agreement", "path"} <= set(dir(metrics))
    steps = {"is_finished", "prepare_data", "load_model", "train", "finish"}
    assert steps <= set(dir(recipe.BaselineJob)) and {*steps, "calibrate", "run"} <= set(dir(recipe.Job))


@pytest.mark.parametrize(("name", "released"), SIGNATURES.items())
def test_released_parameters_keep_their_places_and_defaults(name, released):
    parameters = inspect.signature(getattr(hf_qat, name)).parameters.values()
    found = [str(each.replace(annotation=each.empty)) for each in parameters]
    assert found[: len(released.split())] == released.split()


@pytest.mark.parametrize(("command", "released"), FLAGS.items())
def test_released_flags_exist(command, released, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    offered = set(capsys.readouterr().out.replace(",", " ").split())
    assert {f"--{flag}" for flag in released.split()} <= offered
