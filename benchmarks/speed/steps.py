"""Training steps and sampling on SmolLM2-135M."""

from collections.abc import Callable, Iterator

import torch
from torch import nn
from transformers import AutoTokenizer

from benchmarks.quality.cases import SMOL
from benchmarks.speed.measuring import DEVICE, Figure, in_fresh_process, peak_bytes, seconds_each
from hf_qat import QATConfig
from hf_qat.data.openings import make_prompts
from hf_qat.data.sampler import Sampler
from hf_qat.integrations.transformers.load import load_float, load_trainable
from hf_qat.kernels.device import computing_in, fastest_dtype
from hf_qat.layers.head import Head, HeadSplit
from hf_qat.training.kl import kl_term, summed_loss
from hf_qat.training.rates import ScaleRate

_ROUNDS = 11
_SAMPLED_SEQUENCES, _SAMPLED_LENGTH = 56, 512
"""The sequences that the default run samples, held-out ones included."""


def step_figures() -> Iterator[Figure]:
    kinds = ("float", "QAT", "torchao's QAT", "Distillation")
    seconds = seconds_each({kind: _make_step(kind) for kind in kinds}, _ROUNDS)
    for kind in kinds[1:]:
        yield Figure(f"{kind} step against a float step", f"{seconds[kind] / seconds['float']:.2f}x")


def fp32_step_figures() -> Iterator[Figure]:
    seconds = seconds_each({kind: _make_step(kind, torch.float32) for kind in ("float", "QAT")}, _ROUNDS // 2)
    yield Figure("QAT step against a float step, both in fp32", f"{seconds['QAT'] / seconds['float']:.2f}x")


def step_memory_figures() -> Iterator[Figure]:
    ours, plain = (in_fresh_process(_peak_of_steps, kind) for kind in ("QAT", "float"))
    yield Figure("Peak memory of the QAT step against the float step's", f"{ours / plain:.2f}x")


def sampling_figures() -> Iterator[Figure]:
    model = load_float(SMOL).to(DEVICE)
    prompts = make_prompts(AutoTokenizer.from_pretrained(SMOL), _SAMPLED_SEQUENCES, _SAMPLED_LENGTH, 0)
    first = prompts[:, :1].to(DEVICE)
    options = {"do_sample": True, "top_k": 0, "min_length": _SAMPLED_LENGTH, "max_length": _SAMPLED_LENGTH}
    runs = {
        "ours": lambda: Sampler(model, prompts, 0)(torch.arange(len(prompts)), "to time"),
        "stock": lambda: model.generate(first, attention_mask=torch.ones_like(first), **options),
    }
    with computing_in(fastest_dtype(DEVICE), DEVICE):
        seconds = seconds_each(runs, 1, warm_up=0)
    yield Figure(
        "Our sampler's tokens a second against `generate`", f"{seconds['stock'] / seconds['ours']:.2f}x"
    )


def _peak_of_steps(kind: str) -> int:
    step = _make_step(kind)
    for _ in range(3):
        step()
    return peak_bytes()


def _make_step(kind: str, dtype: torch.dtype | None = None) -> Callable[[], None]:
    """A training step: forward, backward and fused AdamW on 2 x 512 tokens."""
    is_ours = kind in ("QAT", "Distillation")
    model = (load_trainable(SMOL, QATConfig()) if is_ours else load_float(SMOL)).to(DEVICE).train()
    inputs = {
        "input_ids": torch.randint(model.config.vocab_size, (2, 512), device=DEVICE),
        "use_cache": False,
    }
    if kind == "torchao's QAT":
        _prepare_with_torchao(model)
    if kind == "Distillation":
        # As in the recipe, the float table is frozen, and the teacher's hidden states and head are given.
        model.get_input_embeddings().requires_grad_(False)
        split, teacher = HeadSplit(model), torch.randn(1024, model.config.hidden_size, device=DEVICE)
        with computing_in(fastest_dtype(DEVICE), DEVICE):
            teacher_head = Head(model.get_output_embeddings().weight).for_softmax()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)
    scale_rate = ScaleRate(model, optimizer) if is_ours else None
    if scale_rate:
        scale_rate.suit_distillation()

    def step() -> None:
        with computing_in(dtype or fastest_dtype(DEVICE), DEVICE):
            if kind == "Distillation":
                hidden_states, head = split.run(model, inputs)
                loss = summed_loss(hidden_states.flatten(0, 1), head, [(1, kl_term(teacher, teacher_head))])
            else:
                loss = model(**inputs, labels=inputs["input_ids"]).loss
        loss.backward()
        if scale_rate:
            scale_rate.before_step()
        optimizer.step()
        if scale_rate:
            scale_rate.after_step()
        optimizer.zero_grad()

    return step


def _prepare_with_torchao(model: nn.Module) -> None:
    from torchao.quantization import qat, quantize_

    grid = qat.IntxFakeQuantizeConfig(vars(torch)["int4"], group_size=64, is_symmetric=True)
    quantize_(model.get_submodule("model"), qat.QATConfig(weight_config=grid, step="prepare"))
