"""Makes calibration batches from whatever a trainer's loader gives: model inputs, prompts, or neither."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, Trainer

from hf_qat import ranks
from hf_qat.calibration.batches import count_tokens, holds_inputs
from hf_qat.calibration.calibrate import undisturbing
from hf_qat.errors import QATError
from hf_qat.integrations.transformers.read_ahead import read_ahead
from hf_qat.layers.inputs import float_inputs
from hf_qat.layers.shards import is_sharded
from hf_qat.layers.states import unquantized
from hf_qat.layers.trainable import trainable_layers
from hf_qat.log import progress

_LONGEST_COMPLETION = 256
_COMPLETIONS_OF_A_PROMPT = 8
_SEQUENCES_PER_BATCH = 16
_PLAIN_SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_beams": 1}


def calibration_batches(model: PreTrainedModel, trainer: Trainer, loader: Any, tokens: int) -> list[Any]:
    """Batches with this rank's part of `tokens`. The trainer still gets every batch of the loader."""
    reader = _Reader(model, trainer, tokens / ranks.count())
    read_ahead(trainer, loader, reader.take)
    return reader.inputs or reader.generated()


class _Reader:
    """Collects model inputs from a loader's batches, or prompts from which it can generate some."""

    def __init__(self, model: PreTrainedModel, trainer: Trainer, tokens: float) -> None:
        self._model, self._trainer, self._wanted, self._read = model, trainer, tokens, 0
        self.inputs: list[Mapping[str, Any]] = []
        self._prompts: list[tuple[int, ...]] = []
        longest = getattr(trainer.args, "max_completion_length", None) or _LONGEST_COMPLETION
        self._completion = min(longest, _LONGEST_COMPLETION)

    def take(self, batch: Any) -> bool:
        """Adds a batch, and returns whether reading can stop."""
        if parts := list(_model_inputs(self._model, batch)):
            self.inputs += parts
            self._read += sum(count_tokens(self._model, part) for part in parts)
        elif prompts := set(filter(None, map(self._tokenized, _prompts(batch)))):
            new = sorted(prompts.difference(self._prompts))  # such loaders repeat each prompt
            self._prompts += new
            self._read += max(1, len(new)) * self._completion + sum(map(len, new))
        else:
            return True
        return self._read >= self._wanted

    def generated(self) -> list[dict[str, Tensor]]:
        """Batches in which the float model has completed the prompts, or random tokens if there are none."""
        model, prompts = self._model, self._prompts
        can_generate = model.can_generate() and not (model.config.is_encoder_decoder or is_sharded(model))
        if not can_generate and prompts:
            return [_padded(list(map(torch.tensor, rows)), "right") for rows in _grouped(prompts)]
        if not can_generate:
            raise QATError(
                f"The training batches hold no {model.main_input_name} to calibrate on: call "
                "hf_qat.calibrate(model, batches) with the model's own inputs before train()."
            )
        prompts = prompts * _COMPLETIONS_OF_A_PROMPT or self._random_openings()
        layers, batches, tokens = trainable_layers(model).values(), [], 0
        with undisturbing(model), unquantized(layers), float_inputs(layers):
            for rows in progress(_grouped(prompts), "Writing calibration text", "batch"):
                batches.append(self._completed(rows))
                if (tokens := tokens + int(batches[-1]["attention_mask"].sum())) >= self._wanted:
                    break
        return batches

    def _random_openings(self) -> list[tuple[int, ...]]:
        """One-token prompts, enough of them even if the model ends most sequences early."""
        classes, count = self._model.config.get_text_config().vocab_size, 1 + int(self._wanted) // 16
        tokens = torch.randint(classes, (count,), generator=torch.Generator().manual_seed(ranks.index()))
        return [(token,) for token in tokens.tolist()]

    def _completed(self, prompts: list[tuple[int, ...]]) -> dict[str, Tensor]:
        model, rows = self._model, list(map(torch.tensor, prompts))
        width = max(map(len, rows))
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if (length := min(self._completion, context - width if context else self._completion)) > 0:
            inputs = {name: each.to(model.device) for name, each in _padded(rows, "left").items()}
            options = {"max_new_tokens": length, "pad_token_id": 0, "return_dict_in_generate": True}
            output = model.generate(**inputs, **_PLAIN_SAMPLING, **options, use_cache=True)
            written = output.sequences[:, width:].cpu()
            stops = model.generation_config.eos_token_id
            is_stop = torch.isin(written, torch.tensor([] if stops is None else stops)).long()
            is_kept = is_stop.cumsum(-1) - is_stop == 0
            rows = [
                torch.cat([row, new[kept]]) for row, new, kept in zip(rows, written, is_kept, strict=True)
            ]
        return _padded(rows, "right")

    def _tokenized(self, prompt: Any) -> tuple[int, ...]:
        processor = self._trainer.processing_class
        if processor is None:
            return ()
        tokenizer = getattr(processor, "tokenizer", processor)
        if isinstance(prompt, str):
            return tuple(tokenizer(prompt)["input_ids"])
        text = processor.apply_chat_template(
            prompt,
            chat_template=getattr(self._trainer, "chat_template", None),
            add_generation_prompt=True,
            tokenize=False,
            **getattr(self._trainer.args, "chat_template_kwargs", None) or {},
        )
        return tuple(tokenizer(text, add_special_tokens=False)["input_ids"])


def _model_inputs(model: PreTrainedModel, batch: Any) -> Iterator[Mapping[str, Any]]:
    """The model inputs in a batch. Preference pairs hold two, under names such as `chosen_input_ids`."""
    if holds_inputs(model, batch):
        yield batch
    elif isinstance(batch, Mapping):
        main = model.main_input_name
        for prefix in [key.removesuffix(main) for key in batch if key.endswith(f"_{main}")]:
            part = {key.removeprefix(prefix): value for key, value in batch.items() if key.startswith(prefix)}
            if holds_inputs(model, part):
                yield part


def _prompts(batch: Any) -> list[Any]:
    """The prompts in a batch of a generating trainer, such as GRPO's: a list of rows or a dict of columns."""
    if isinstance(batch, Mapping):
        prompts = batch.get("prompt", ())
    else:
        rows = batch if isinstance(batch, list) else ()
        prompts = [row.get("prompt") for row in rows if isinstance(row, Mapping)]
    return [prompt for prompt in prompts if isinstance(prompt, str | list)]


def _grouped(rows: list[tuple[int, ...]]) -> list[list[tuple[int, ...]]]:
    return [rows[start : start + _SEQUENCES_PER_BATCH] for start in range(0, len(rows), _SEQUENCES_PER_BATCH)]


def _padded(rows: list[Tensor], side: str) -> dict[str, Tensor]:
    columns = {"input_ids": rows, "attention_mask": list(map(torch.ones_like, rows))}
    return {name: pad_sequence(each, batch_first=True, padding_side=side) for name, each in columns.items()}
