import weakref

import pytest
import torch

from hf_qat import calibrate
from hf_qat.calibration import reuse
from hf_qat.calibration.activation_cache import ActivationCache
from hf_qat.calibration.channel_scaling import scale_channels
from hf_qat.calibration.hooks import input_of
from hf_qat.layers.states import unquantized
from tests import tiny


def calibrated(model):
    """The weights, and how often the first block's attention has been worked out."""
    calls, attention = [], next(module for module in model.modules() if "Attention" in type(module).__name__)
    with next(attention.children()).register_forward_hook(lambda *_: calls.append(1)):
        calibrate(model, tiny.batches(8))
    return model.state_dict(), len(calls)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
def test_kept_outputs_spare_passes_and_change_nothing(architecture, prepare, monkeypatch):
    monkeypatch.setattr(reuse.RecordedInputs, "get", lambda *_: None)
    ours, calls = calibrated(prepare(architecture))
    monkeypatch.setattr(reuse, "_FEWEST_BATCHES", 1000)
    plain, plain_calls = calibrated(prepare(architecture))
    tiny.assert_same(ours, plain)
    assert calls < plain_calls


def test_a_part_that_leaves_something_for_a_later_one_is_run_each_time(prepare, monkeypatch):
    def entangled():
        model, left = prepare(), {}
        block = model.model.layers[0]
        block.self_attn.o_proj.register_forward_hook(lambda _, args, output: left.update(output=output))
        block.mlp.register_forward_pre_hook(lambda _, args: args[0] + left["output"])
        return calibrated(model)[0]

    monkeypatch.setattr(reuse.RecordedInputs, "get", lambda *_: None)
    ours = entangled()
    monkeypatch.setattr(reuse, "_FEWEST_BATCHES", 1000)
    tiny.assert_same(ours, entangled())


def test_recorded_inputs_follow_channel_scaling(prepare):
    checked = []

    def compare(block):
        for layer, *_ in block.groups[1:-1]:
            with unquantized(block.layers):
                expected, _ = input_of(layer, lambda: block.original.run(3))
            torch.testing.assert_close(block.float_inputs.get(layer, 3), expected)
            checked.append(bool((layer.channel_scales.columns != 1).any()))

    calibrate(prepare(), tiny.batches(4), steps=[scale_channels, compare])
    assert checked and all(checked)


def test_routed_experts_may_stay_in_float_before_shared_ones(prepare):
    model = prepare("deepseek_v3", modules_to_not_convert=["*.experts.*"])
    rounded = tiny.kl(tiny.build("deepseek_v3"), model)
    calibrate(model, tiny.batches(4))
    assert tiny.kl(tiny.build("deepseek_v3"), model) < rounded


def test_no_cache_outlives_its_block(prepare, monkeypatch):
    live, counts, append = weakref.WeakSet(), [], ActivationCache.append

    def counting(cache, tensor):
        live.add(cache)
        counts.append(len(live))
        append(cache, tensor)

    monkeypatch.setattr(ActivationCache, "append", counting)
    calibrate(prepare(), tiny.batches(2))
    assert max(counts) == 4  # the blocks' metrics, both inputs and the targets
