"""A multimodal source of which only the language model was loaded. It is saved whole again."""

import copy
import json
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from hf_qat.layers.experts import split_experts


@dataclass(frozen=True)
class Composite:
    config: dict[str, Any]
    part: str
    """The key of the language model's config."""

    @classmethod
    def around(cls, model: PreTrainedModel, source: PreTrainedModel) -> "Composite | None":
        """None unless `model` is the language model of `source`."""
        for part in source.config.sub_configs:
            if type(getattr(source.config, part, None)) is type(model.config):
                return cls(json.loads(source.config.to_json_string()), part)
        return None

    def config_with(self, language: dict[str, Any]) -> dict[str, Any]:
        outer = ("architectures", "quantization_config", "transformers_version")
        config = {**self.config, self.part: {k: v for k, v in language.items() if k not in outer}}
        if "tie_word_embeddings" in language:
            config["tie_word_embeddings"] = language["tie_word_embeddings"]
        return copy.deepcopy(config)


def skeleton_of(config: dict[str, Any], model: PreTrainedModel) -> PreTrainedModel | None:
    """The model that a config.json describes, on the meta device, with its experts split.

    None if its class is neither that of `model` nor one that transformers can build here.
    """
    name = (config.get("architectures") or [""])[0]
    kinds = (kind for kind in type(model).__mro__ if kind.__name__ == name)
    kind: Any = next(kinds, None) or getattr(transformers, name, None)
    if kind is None or kind.config_class is None:
        return None
    fields = json.loads(json.dumps(config), object_hook=_with_special_floats)
    fields.pop("quantization_config", None)
    try:
        with torch.device("meta"):
            skeleton = kind._from_config(kind.config_class.from_dict(fields), dtype=torch.float32)
    except ImportError:  # a tower may need a package that its language model does not
        return None
    split_experts(skeleton)
    return skeleton


def _with_special_floats(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes it as an object."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value
