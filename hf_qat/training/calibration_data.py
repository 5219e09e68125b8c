"""Makes calibration batches from whatever a trainer's loader gives: model inputs, prompts, or neither."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, Trainer

from hf_qat import ranks
from hf_qat.calibration.batches import count_tokens, holds_inputs, is_causal_lm
from hf_qat.calibration.calibrate import undisturbing
from hf_qat.errors import QATError
from hf_qat.integrations.transformers.trainer import read_ahead
from hf_qat.layers.inputs import float_inputs
from hf_qat.layers.shards import is_sharded
from hf_qat.layers.states import unquantized
from hf_qat.layers.trainable import trainable_layers
from hf_qat.log import progress

Prompt = tuple[int, ...]
_LONGEST_COMPLETION = 256
_COMPLETIONS_OF_A_PROMPT = 8
_SEQUENCES_PER_BATCH = 16
_PLAIN_SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_beams": 1}


def calibration_batches(model: PreTrainedModel, trainer: Trainer, loader: Any, tokens: int) -> list[Any]:
    """Batches with this rank's part of `tokens`. The trainer still gets every batch of the loader."""
    inputs: list[Mapping[str, Any]] = []
    prompts: list[Prompt] = []
    longest = getattr(trainer.args, "max_completion_length", None) or _LONGEST_COMPLETION
    completion, wanted, read = min(longest, _LONGEST_COMPLETION), tokens / ranks.count(), 0

    def take(batch: Any) -> bool:
        """Adds a batch, and returns whether reading can stop."""
        nonlocal read
        if parts := _model_inputs(model, batch):
            inputs.extend(parts)
            read += sum(count_tokens(model, part) for part in parts)
        elif found := {ids for prompt in _prompts(batch) if (ids := _tokenized(trainer, prompt))}:
            new = sorted(found.difference(prompts))  # such loaders repeat each prompt
            prompts.extend(new)
            read += max(1, len(new)) * completion + sum(map(len, new))
        else:
            return True
        return read >= wanted

    read_ahead(trainer, loader, take)
    if inputs:
        return inputs
    if is_causal_lm(model) and not is_sharded(model):
        return _generated(model, prompts, completion, wanted)
    if not prompts:
        raise QATError(
            f"The training batches hold no {model.main_input_name} to calibrate on: call "
            "hf_qat.calibrate(model, batches) with the model's own inputs before train()."
        )
    return [_padded(group, "right") for group in _grouped(prompts)]


def _generated(model: PreTrainedModel, prompts: list[Prompt], completion: int, wanted: float) -> list[Any]:
    """Batches in which the float model has completed the prompts, or random tokens if there are none."""
    prompts = prompts * _COMPLETIONS_OF_A_PROMPT
    if not prompts:  # enough of them even if the model ends most sequences early
        classes, count = model.config.get_text_config().vocab_size, 1 + int(wanted) // 16
        openers = torch.randint(classes, (count,), generator=torch.Generator().manual_seed(ranks.index()))
        prompts = [(token,) for token in openers.tolist()]
    layers, batches, tokens = trainable_layers(model).values(), [], 0
    with undisturbing(model), unquantized(layers), float_inputs(layers):
        for group in progress(_grouped(prompts), "Writing calibration text", "batch"):
            batches.append(_padded(_completed(model, group, completion), "right"))
            if (tokens := tokens + int(batches[-1]["attention_mask"].sum())) >= wanted:
                break
    return batches


def _completed(model: PreTrainedModel, prompts: list[Tensor], completion: int) -> list[Tensor]:
    """Each prompt and up to `completion` sampled tokens, as far as the first that ends a sequence."""
    width = max(map(len, prompts))
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if (length := min(completion, context - width if context else completion)) <= 0:
        return prompts
    inputs = send_to_device(_padded(prompts, "left"), model.device)
    options = {"max_new_tokens": length, "pad_token_id": 0, "return_dict_in_generate": True}
    output = model.generate(**inputs, **_PLAIN_SAMPLING, **options, use_cache=True)
    written, stops = output.sequences[:, width:].cpu(), model.generation_config.eos_token_id
    is_stop = torch.isin(written, torch.tensor([] if stops is None else stops)).long()
    is_kept = is_stop.cumsum(-1) - is_stop == 0
    return [torch.cat([old, new[kept]]) for old, new, kept in zip(prompts, written, is_kept, strict=True)]


def _tokenized(trainer: Trainer, prompt: Any) -> Prompt:
    if (processor := trainer.processing_class) is None:
        return ()
    tokenizer = getattr(processor, "tokenizer", processor)
    if isinstance(prompt, str):
        return tuple(tokenizer(prompt)["input_ids"])
    text = processor.apply_chat_template(
        prompt,
        chat_template=getattr(trainer, "chat_template", None),
        add_generation_prompt=True,
        tokenize=False,
        **getattr(trainer.args, "chat_template_kwargs", None) or {},
    )
    return tuple(tokenizer(text, add_special_tokens=False)["input_ids"])


def _model_inputs(model: PreTrainedModel, batch: Any) -> list[Mapping[str, Any]]:
    """The model inputs in a batch. Preference pairs hold two, under names such as `chosen_input_ids`."""
    if holds_inputs(model, batch):
        return [batch]
    main, keys = model.main_input_name, batch if isinstance(batch, Mapping) else ()
    prefixes = [key.removesuffix(main) for key in keys if key.endswith(f"_{main}")]
    parts = [
        {key.removeprefix(each): batch[key] for key in keys if key.startswith(each)} for each in prefixes
    ]
    return [part for part in parts if holds_inputs(model, part)]


def _prompts(batch: Any) -> list[Any]:
    """The prompts in a generating trainer's batch, such as GRPO's: a list of examples or a dict of lists."""
    if isinstance(batch, Mapping):
        prompts = batch.get("prompt", ())
    else:
        examples = batch if isinstance(batch, list) else ()
        prompts = [each.get("prompt") for each in examples if isinstance(each, Mapping)]
    return [prompt for prompt in prompts if isinstance(prompt, str | list)]


def _grouped(prompts: list[Prompt]) -> list[list[Tensor]]:
    starts = range(0, len(prompts), _SEQUENCES_PER_BATCH)
    return [list(map(torch.tensor, prompts[start : start + _SEQUENCES_PER_BATCH])) for start in starts]


def _padded(sequences: list[Tensor], side: str) -> dict[str, Tensor]:
    columns = {"input_ids": sequences, "attention_mask": list(map(torch.ones_like, sequences))}
    return {name: pad_sequence(each, batch_first=True, padding_side=side) for name, each in columns.items()}
