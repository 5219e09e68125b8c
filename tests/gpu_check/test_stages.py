"""Every stage of `make gpu-check` passes on the CPU, and fails once what it checks is broken."""

from pkgutil import resolve_name

import pytest
import torch
from transformers import Trainer

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.report import FAILED, MEASURED, PASSED
from benchmarks.gpu_check.stages import STAGES, calibration
from benchmarks.gpu_check.worker import run_check
from hf_qat.grids.quantize import Scales
from hf_qat.kernels import compiling, fake_quant, feedback
from hf_qat.kernels.packed_weight import PackedWeight
from hf_qat.layers import grouped
from tests.kernels.compiler import needs_compiler


def divide_approximately(patch):
    class ByReciprocal(Scales):
        def in_steps(self, weight):
            return weight * (1 / self.step)

    patch.setattr(compiling, "_compiled", lambda kernel: kernel)
    patch.setattr(fake_quant, "Scales", ByReciprocal)


def multiply_wrongly(patch, factor=1.001):
    right = PackedWeight.matmul
    patch.setattr(PackedWeight, "matmul", lambda self, inputs: right(self, inputs) * factor)


def round_without_feedback(patch):
    right = feedback.KERNELS["cpu"]
    patch.setitem(
        feedback.KERNELS,
        "cpu",
        lambda sweep, *rest: right(sweep._replace(feedback=0 * sweep.feedback), *rest),
    )


def swap_experts(patch):
    right = grouped.joined_weight
    patch.setattr(grouped, "joined_weight", lambda layers, dtype: right(layers[::-1], dtype))


def skip(owner, name):
    return lambda patch: patch.setattr(owner, name, lambda *args, **kwargs: None)


# References are cached by then, so a fault reaches only the run under test.
FAULTS = {
    "fused-kernels": ("weight: INT4, groups of 64, symmetric, fp32", divide_approximately),
    "rounding-kernel": ("INT4, groups of 64, symmetric", round_without_feedback),
    "experts": ("training, full", swap_experts),
    "packed-kernels": ("INT4, groups of 32, symmetric", multiply_wrongly),
    "calibration": ("llama, fp32", skip(calibration, "calibrate")),
    "train-scales": ("QATTrainer, fp32", skip(torch.optim.AdamW, "step")),
    "resuming": ("scales, fp32", skip(Trainer, "_load_rng_state")),
    "loading": ("llama", multiply_wrongly),
    "recipe": ("eval", lambda patch: multiply_wrongly(patch, 1.1)),
}


ALIKE_WHEN_TINY = {"memory-1.3b", "memory-8b"}
"""They differ from "memory-experts" in little but their sizes."""
COMPILING = {"fused-kernels", "rounding-kernel"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[needs_compiler] * (name in COMPILING))
        for name in STAGES
        if name not in ALIKE_WHEN_TINY
    ],
)
@pytest.mark.slow("recipe", "streaming")
def test_a_stage_passes_until_it_meets_a_fault(name, tmp_path, monkeypatch):
    stage = STAGES[name]
    checks = resolve_name(stage.function)(Bench.on("cpu", tmp_path), *stage.arguments)
    rows = [row for each in checks.items() for row in run_check(*each)]
    assert rows and not [row for row in rows if row.status not in (PASSED, MEASURED)]
    if name in FAULTS:
        check, cause = FAULTS[name]
        cause(monkeypatch)
        assert any(row.status == FAILED and row.value > row.limit for row in run_check(check, checks[check]))


def test_a_kernel_that_does_not_compile_fails_its_check(tmp_path, monkeypatch):
    def refuse(kernel):
        raise torch._dynamo.exc.TorchDynamoException("no Triton")

    monkeypatch.setattr(compiling, "FUSING_DEVICES", {"cpu"})
    monkeypatch.setattr(compiling, "_compiled", refuse)
    checks = resolve_name(STAGES["fused-kernels"].function)(Bench.on("cpu", tmp_path))
    [failure] = [row for row in run_check("KL", checks["KL: bf16"]) if row.status == FAILED]
    assert "no Triton" in failure.measure
