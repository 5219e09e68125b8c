"""The options of `from_pretrained` and `save_pretrained`, and the other Auto classes on a saved model."""

import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, LlamaForCausalLM

from tests import tiny
from tests.twin.table import FULL_WIDTH, SMALL, TWO_BLOCKS, row


def reloaded(side, model, auto_class=AutoModelForCausalLM, saving=None, **options):
    model.save_pretrained(side.folder / "out", **saving or {})
    return auto_class.from_pretrained(side.folder / "out", **options)


def hidden_states(model):
    """The whole model runs first, since that is when compressed-tensors expands its layers."""
    model(tiny.tokens(1))
    return model.base_model(tiny.tokens()).last_hidden_state


def observed(side, model):
    """Its logits, now and once it is saved."""
    return tiny.logits(model), tiny.logits(reloaded(side, model))


@row(
    cases={
        "auto_dtype": {"dtype": "auto"},
        "bfloat16": {"dtype": torch.bfloat16},
        "float16": {"dtype": "float16"},
        "device_map": {"device_map": "cpu"},
        "device_map_auto": {"device_map": "auto", "max_memory": {"cpu": "1GiB"}},
        "eager": {"attn_implementation": "eager"},
        "no_mmap": {"disable_mmap": True, "use_safetensors": True, "low_cpu_mem_usage": True},
        "config_fields": {"num_hidden_layers": 1, "rms_norm_eps": 0.1},
        "untied": {"tie_word_embeddings": False},
    }
)
def option(side, options):
    model = side.load("llama-untied", size=TWO_BLOCKS if "num_hidden_layers" in options else SMALL, **options)
    again = reloaded(side, model)
    return tiny.logits(model), tiny.logits(again), again.dtype, model.config._attn_implementation


def write_in_shards(folder, subfolder, variant):
    tiny.build("mixtral", **FULL_WIDTH).save_pretrained(
        folder / subfolder, variant=variant, max_shard_size="100KB"
    )


@row(cases={"subfolder": {"subfolder": "inner"}, "variant": {"variant": "fp32"}})
def other_files(side, options):
    folder = side.shared(write_in_shards, options.get("subfolder", ""), options.get("variant"))
    return observed(side, AutoModelForCausalLM.from_pretrained(folder, **side.options(), **options))


@row()
def pickled_weights(side):
    shutil.copytree(side.source("llama", torch.float32, **SMALL), side.folder / "float")
    torch.save(tiny.build("llama", seed=1, **SMALL).state_dict(), side.folder / "float/pytorch_model.bin")
    model = AutoModelForCausalLM.from_pretrained(
        side.folder / "float", use_safetensors=False, **side.options()
    )
    return observed(side, model)


@row()
def config_object(side):
    return observed(
        side,
        side.load(
            config=AutoConfig.from_pretrained(side.source("llama", torch.float32, **SMALL), rms_norm_eps=0.1)
        ),
    )


@row()
def generation_config(side):
    model = side.load(generation_config=GenerationConfig(max_new_tokens=3))
    return reloaded(side, model).generation_config.max_new_tokens


@row(cases={"llama": "llama", "mixtral": "mixtral"})
def state_dict(side, architecture):
    original = tiny.build(architecture, **FULL_WIDTH)
    options = {"config": original.config, "state_dict": original.state_dict(), **side.options()}
    return observed(side, type(original).from_pretrained(None, **options))


@row()
def key_mapping(side):
    folder = shutil.copytree(side.source("llama", torch.float32, **SMALL), side.folder / "float")
    tensors = {
        key.replace(".mlp.", ".ffn."): t.clone() for key, t in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    mapping = {r"\.ffn\.": ".mlp."}
    model = LlamaForCausalLM.from_pretrained(folder, key_mapping=mapping, **side.options())
    return tiny.logits(model), tiny.logits(reloaded(side, model, key_mapping=mapping))


@row()
def loading_info(side):
    auto = transformers.AutoModelForSequenceClassification
    _, report = side.load("llama-untied", auto, output_loading_info=True)
    return {kind: sorted(keys) for kind, keys in report.items()}


@row(cases={"stock": {}, "packed": {"embedding_bits": 8}})
def other_labels(side, settings):
    auto = transformers.AutoModelForSequenceClassification
    model = side.load("bert", auto, settings, num_labels=2)
    again = reloaded(side, model, auto, num_labels=5, ignore_mismatched_sizes=True)
    return again.classifier.weight.shape, hidden_states(again)


@row()
def larger_vocabulary(side):
    model = side.load(vocab_size=300, ignore_mismatched_sizes=True)
    return tiny.logits(reloaded(side, model)).shape


@row(
    cases={
        "stock": {},
        "packed": {"embedding_bits": 8},
        "mixed": {"overrides": {"1": {"group_size": 32}}},
    }
)
def other_classes(side, settings):
    tasks = {
        "llama-untied": ["", "ForSequenceClassification"],
        "bert": ["", "ForTokenClassification", "ForQuestionAnswering"],
    }
    states = []
    for architecture, names in tasks.items():
        size = {} if "overrides" in settings else SMALL  # they name the second block
        side.load(architecture, settings=settings, size=size).save_pretrained(side.folder / architecture)
        autos = (getattr(transformers, f"AutoModel{name}") for name in names)
        states += [hidden_states(auto.from_pretrained(side.folder / architecture)) for auto in autos]
    return states


@row(cases={"stock": {}, "mixed": {"modules_to_not_convert": ["q_proj"]}})
def a_body_gains_a_head(side, settings):
    body = side.load("llama", transformers.AutoModel, settings)
    return tiny.logits(reloaded(side, body))


@row(cases={"gemma3": "gemma3_vision", "qwen3_5": "qwen3_5_vision"}, modes=["full"])
def other_classes_with_a_tower(side, architecture):
    side.load(architecture, settings={"modules_to_not_convert": ["q_proj"]}, size={}).save_pretrained(
        side.folder
    )
    autos = transformers.AutoModel, AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
    return [hidden_states(auto.from_pretrained(side.folder)) for auto in autos]


@row(
    cases={
        "shards": {"max_shard_size": "50KB"},
        "variant": {"variant": "small"},
        "names_in_memory": {"save_original_format": False},
        "old_keywords": {"safe_serialization": True},
    }
)
def saving(side, options):
    again = reloaded(
        side,
        side.load("mixtral", size=FULL_WIDTH),
        saving=options,
        variant=options.get("variant"),
    )
    files = [file.name for file in (side.folder / "out").glob("model*")]
    keys = [key for file in (side.folder / "out").glob("*.safetensors") for key in load_file(file)]
    return (
        tiny.logits(again),
        files if len(files) == 1 else "shards",
        any("block_sparse_moe" in key for key in keys),
    )


@row()
def saving_its_state_dict(side):
    model = side.load()
    return tiny.logits(reloaded(side, model, saving={"state_dict": model.state_dict()}))


@row(refused="load_state_dict")
def saving_another_state_dict(side):
    model = side.load()
    state = {key: each * 2 if "norm" in key else each for key, each in model.state_dict().items()}
    return tiny.logits(reloaded(side, model, saving={"state_dict": state}))


@row(cases={"folder": "out", "checkpoint": "checkpoint-1"})
def a_saved_model_in_a_subfolder(side, name):
    side.load(settings={"embedding_bits": 8}).save_pretrained(side.folder / name, variant="small")
    return tiny.logits(AutoModelForCausalLM.from_pretrained(side.folder, subfolder=name, variant="small"))
