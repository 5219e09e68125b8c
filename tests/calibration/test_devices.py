"""Calibration on several ranks against one, and without the kernels that Apple's MPS lacks."""

import os
import re
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

from hf_qat import QATConfig, calibrate, ranks
from hf_qat.calibration import channel_scaling, gptq, input_error_correction
from hf_qat.calibration.hessian import Hessian
from tests import processes, tiny


def statistics(folder):
    """SmoothQuant's peaks, and the squared weights of the tokens of each Hessian."""
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    peaks, weights = [], defaultdict(float)
    smoothing, add = channel_scaling.smoothquant_factors, Hessian.add

    def watch_peaks(group, gathered):
        peaks.append(gathered.peaks[group[0]].tolist())
        return smoothing(group, gathered)

    def watch_weights(self, inputs, root_weights):
        weights[self] += float(root_weights.square().sum())
        return add(self, inputs, root_weights)

    config = QATConfig(bits=8, activations="int8")
    model = tiny.auto_class("mixtral").from_pretrained(folder, quantization_config=config)
    rows = tiny.tokens(4, 16).index_fill(
        1, torch.tensor(0), 1
    )  # with one opening, no short sequences are added
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(channel_scaling, "smoothquant_factors", watch_peaks)
        patch.setattr(Hessian, "add", watch_weights)
        calibrate(model, rows.split(2)[ranks.index() :: ranks.count()], reconstruction_passes=0)
    return torch.tensor(peaks), torch.tensor(list(weights.values()))


def test_two_ranks_have_the_statistics_of_one(source):
    folder = source("mixtral", num_hidden_layers=1)
    (peaks, weights), ranked = statistics(folder), processes.run(2, statistics, folder)
    for own_peaks, _ in ranked:
        torch.testing.assert_close(own_peaks, peaks)
    torch.testing.assert_close(ranked[0][1] + ranked[1][1], weights)


class OnMps(torch.Tensor):
    """Stays "on the device" until it is moved to the CPU, and has no eigenvalues there."""

    is_mps, device = True, "mps"

    def to(self, where):
        plain = self.as_subclass(torch.Tensor)
        return plain if where == torch.device("cpu") else self

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function in (torch.linalg.eigh, torch.linalg.eigvalsh):
            raise NotImplementedError("aten::_linalg_eigh is not implemented for MPS")
        return super().__torch_function__(function, types, args, kwargs)


def test_eigenvalues_are_not_asked_of_mps():
    noisy, noise = torch.randn(2, 12, 8, generator=torch.Generator().manual_seed(0))
    actual = input_error_correction._wiener_filter(3 * noisy.as_subclass(OnMps), noise.as_subclass(OnMps))
    tiny.assert_same(
        actual.as_subclass(torch.Tensor), input_error_correction._wiener_filter(3 * noisy, noise)
    )


def test_mps_has_every_other_kernel_that_calibration_uses(prepare):
    """By torch's own table of kernels. MPS has no float64 either."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    backends, used = defaultdict(set), set()
    for entry in yaml.load(table.read_text(encoding="utf-8"), getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if "Composite" not in (own := ", ".join(entry.get("dispatch", ()))):
            backends[re.split(r"_?[.(]", entry["func"])[0]].update(own.split(", "))

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert getattr(result, "dtype", None) != torch.float64, function
            used.add(function.overloadpacket.__name__.rstrip("_"))
            return result

    model = prepare("qwen3_moe", bits=3, embedding_bits=4, train_mode="lora")
    with Watching():
        calibrate(model, tiny.batches(1))
    lacking = {name for name in used if "CUDA" in backends[name] and "MPS" not in backends[name]}
    assert "linalg_cholesky_ex" in used and lacking <= {"_linalg_eigh"}


def round_a_group(folder):
    """The weights, and how many rows this rank has rounded."""
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    model = tiny.auto_class("llama").from_pretrained(folder, quantization_config=QATConfig(grid="nvfp4"))
    attention, rows, whole = model.model.layers[0].self_attn, [], gptq.round_weights
    layers = attention.q_proj, attention.k_proj
    torch.manual_seed(0)
    inputs, *outputs = (torch.cov(torch.randn(size, 200)) for size in (64, 64, 32))

    def counting(grid, inputs, weight, *params):
        rows.append(weight.shape[1])
        return whole(grid, inputs, weight, *params)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gptq, "round_weights", counting)
        weights, fishers = {layer: layer.matrix for layer in layers}, dict(zip(layers, outputs, strict=True))
        gptq.quantize_group(weights, gptq.ErrorFeedback.of_inputs(inputs, layers), fishers)
    return [layer.quantized_matrix() for layer in layers], sum(rows)


def test_ranks_divide_the_rounding_and_get_the_codes_of_one(source):
    expected, rows = round_a_group(source())
    for actual, own_rows in processes.run(2, round_a_group, source()):
        tiny.assert_same(actual, expected)
        assert abs(own_rows - rows / 2) < 0.1 * rows  # a band may have an odd number
