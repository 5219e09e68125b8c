"""Runs one peer, in the peers' environment: `python peers.py METHOD MODEL SETTINGS_AS_JSON`.

In its working folder it reads rows.pt. It writes its time and versions to peer.json, and the quantized
model's values, in float, to state.pt. If the settings name a format to `export`, AutoRound writes that.
"""

import json
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

BATCH_ROWS = 2
_PACKAGES = {"AutoRound": "auto-round", "GPTQ": "llmcompressor", "torchao QAT": "torchao"}


def auto_round(model: Any, tokenizer: Any, rows: Tensor, export: str | None = None, **settings: Any) -> None:
    from auto_round import AutoRound

    data = {"dataset": [row[None] for row in rows], "nsamples": len(rows), "seqlen": rows.shape[1]}
    options = {"device_map": "cpu", "low_cpu_mem_usage": False, "enable_torch_compile": False}
    peer = AutoRound(model, tokenizer, **data, **options | {"batch_size": BATCH_ROWS} | settings)
    if export:
        peer.quantize_and_save("export", format=export)
    else:
        peer.quantize()


def gptq(
    model: Any, tokenizer: Any, rows: Tensor, preset: str | None = None, qad: Any = None, **weights: Any
) -> None:
    """With the settings `qad`, each block is then distilled."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.qad import QADModifier
    from llmcompressor.modifiers.quantization import GPTQModifier

    if preset:
        weights = preset_name_to_scheme(preset, []).weights.model_dump() | weights
    group = {"targets": ["Linear"], "weights": weights}
    recipe = [GPTQModifier(config_groups={"group_0": group}, ignore=["lm_head"])]
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict(
            {"input_ids": rows.tolist(), "attention_mask": torch.ones_like(rows).tolist()}
        ),
        recipe=recipe if qad is None else [*recipe, QADModifier(**qad)],
        pipeline="sequential",
        max_seq_length=rows.shape[1],
        num_calibration_samples=len(rows),
    )


def torchao_qat(
    model: Any, tokenizer: Any, rows: Tensor, bits: int, group_size: int, rate: float = 2e-5
) -> None:
    """One pass on the language-model loss, as in torchao's own examples."""
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    def in_blocks(module: nn.Module, name: str) -> bool:
        return isinstance(module, nn.Linear) and name != "lm_head"

    grid = IntxFakeQuantizeConfig(getattr(torch, f"int{bits}"), group_size=group_size, is_symmetric=True)
    quantize_(model, QATConfig(weight_config=grid, step="prepare"), filter_fn=in_blocks)
    batches = rows.split(BATCH_ROWS)
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    has_bf16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    for batch in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    for module in model.modules():
        if hasattr(module, "weight_fake_quantizer"):
            module.weight.data = module.weight_fake_quantizer(module.weight).detach()


def as_linears(model: nn.Module) -> set[str]:
    """Replaces GPT-2's Conv1D, which some peers skip, by Linear. Returns the transposed weights' names."""
    converted = {name: module for name, module in model.named_modules() if isinstance(module, Conv1D)}
    for name, module in converted.items():
        linear = nn.Linear(*module.weight.shape)
        linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
        model.set_submodule(name, linear)
    return {f"{name}.weight" for name in converted}


def uncast(found: Tensor, original: Tensor) -> Tensor:
    """AutoRound casts the whole model to bf16. What only the cast changed gets its precision back."""
    return original if torch.equal(found, original.to(found.dtype)) else found.float()


def main(method: str, name: str, settings_json: str) -> None:
    run: Any = {"AutoRound": auto_round, "GPTQ": gptq, "torchao QAT": torchao_qat}[method]
    settings, start = json.loads(settings_json), time.perf_counter()
    if "export" in settings:  # AutoRound's converter stops at the attention masks in GPT-2's original file
        for kind in AutoModelForCausalLM, AutoTokenizer:
            kind.from_pretrained(name).save_pretrained("float")
        name = str(Path("float").resolve())
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    transposed = set() if "export" in settings else as_linears(model)
    run(model, AutoTokenizer.from_pretrained(name), torch.load("rows.pt"), **settings)
    seconds = time.perf_counter() - start

    if "export" not in settings:
        state = {key: each.T if key in transposed else each for key, each in model.state_dict().items()}
        original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).state_dict()
        torch.save({key: uncast(state[key], each) for key, each in original.items()}, "state.pt")
    versions = {package: version(package) for package in (_PACKAGES[method], "torch", "transformers")}
    Path("peer.json").write_text(json.dumps({"seconds": seconds, "versions": versions}))


if __name__ == "__main__":
    main(*sys.argv[1:])
