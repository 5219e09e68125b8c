"""PEFT's calls. `train_mode="lora"` has an update of its own, and refuses a second."""

import copy
import pickle
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.twin import table

try:
    import peft
    import peft.helpers
except ImportError:

    def row(**options):
        return lambda script: script
else:
    row = partial(table.row, modes=("full", "scales"))


def config(**changes):
    options = {"r": 4, "lora_alpha": 4, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**{**options, **changes})


def adapted(side, model=None, **changes):
    model = model or side.load()
    torch.manual_seed(0)
    return peft.get_peft_model(model, config(**changes))


def write_adapters(folder):
    second = {"r": 2, "lora_alpha": 1, "target_modules": ["q_proj", "down_proj"]}
    for name, changes in ("first", {}), ("second", second):
        adapted(None, tiny.build("llama", **table.SMALL), **changes).save_pretrained(folder / name)


def learnt(side, name="first"):
    """The folder of an adapter of the float model."""
    return str(side.shared(write_adapters) / name)


def with_two(side):
    model = peft.PeftModel.from_pretrained(side.load(), learnt(side))
    model.load_adapter(learnt(side, "second"), "other")
    return model


def reloaded(side, model):
    """What is saved, as a model: ours is merged, and the twin's is an adapter that names its base."""
    model.save_pretrained(side.folder / "saved")
    return tiny.logits(AutoModelForCausalLM.from_pretrained(side.folder / "saved"))


@row(modes=("full", "scales", "lora"), refused={"lora": "update of its own"})
def train_and_save(side):
    model = adapted(side, task_type="CAUSAL_LM", lora_dropout=0.05)
    loss = side.trainer(model, {"gradient_checkpointing": True}).train().training_loss
    trained = sorted(name for name, each in model.named_parameters() if each.requires_grad)
    return loss, trained, model.get_nb_trainable_parameters()[0], reloaded(side, model)


@row(cases={str(start): start for start in (True, "gaussian", "orthogonal", "eva")})
def start(side, kind):
    return tiny.logits(tiny.disturb(adapted(side, init_lora_weights=kind)))


@row(modes=("full",), refused="merge_and_unload", cases={kind: kind for kind in ("pissa", "olora", "mica")})
def start_from_the_base(side, kind):
    return tiny.logits(adapted(side, init_lora_weights=kind))


@row()
def switch_and_delete(side):
    model, seen = with_two(side), []
    for names in ("other", ["default", "other"], "default"):
        model.base_model.set_adapter(names)
        seen.append(tiny.logits(model))
    with model.disable_adapter():
        seen.append(tiny.logits(model))
    model.delete_adapter("default")
    return seen, tiny.logits(model), model.get_model_status().active_adapters


@row()
def merge_and_unmerge(side):
    model = with_two(side)
    model.merge_adapter(["default", "other"], safe_merge=True)
    merged, names = tiny.logits(model), model.get_model_status().merged_adapters
    model.unmerge_adapter()
    return merged, names, tiny.logits(model)


@row(
    cases={
        "plain": lambda model: model.unload(),
        "merged": lambda model: model.merge_and_unload(safe_merge=True),
        "named": lambda model: model.merge_and_unload(adapter_names=["other"]),
    }
)
def unload(side, call):
    model = call(with_two(side))
    return type(model).__name__, tiny.logits(model), reloaded(side, model)


@row(cases={kind: kind for kind in ("cat", "svd")})
def add_weighted_adapter(side, kind):
    model = with_two(side)
    model.add_weighted_adapter(["default", "other"], [0.5, -0.5], "mix", combination_type=kind)
    model.set_adapter("mix")
    return tiny.logits(model)


@row()
def prepare_model_for_kbit_training(side):
    model = adapted(side, peft.prepare_model_for_kbit_training(side.load()))
    loss = side.trainer(model, {"save_steps": 1, "save_strategy": "steps"}).train().training_loss
    again = adapted(side, peft.prepare_model_for_kbit_training(side.load()))
    side.trainer(again).train(str(side.folder / "checkpoint-1"))
    return loss, tiny.logits(again), reloaded(side, model)


@row()
def state_dict(side):
    state, other = peft.get_peft_model_state_dict(adapted(side)), adapted(side, init_lora_weights=True)
    peft.set_peft_model_state_dict(other, state)
    side.trainer(other).train()
    return state, tiny.logits(other)


@row(cases={"eager": False, "low_cpu_mem_usage": True})
def from_pretrained(side, lazily):
    folder = learnt(side)
    return tiny.logits(peft.PeftModel.from_pretrained(side.load(), folder, low_cpu_mem_usage=lazily))


@row()
def rescale_copy_and_generate(side):
    model = pickle.loads(pickle.dumps(copy.deepcopy(with_two(side))))
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(input_ids=tiny.tokens(), **options).logits


@row(modes=("full",), refused="set_adapter")
def mixed_batch(side):
    return with_two(side).eval()(input_ids=tiny.tokens(), adapter_names=["default", "other"]).logits


@row(modes=("full",), refused="set_adapter")
def save_a_resting_adapter(side):
    with_two(side).save_pretrained(side.folder, selected_adapters=["other"])
    return True


@row(modes=("full",), refused="shares its grid")
def add_an_adapter_on_a_tied_head(side):
    model = adapted(side, side.load(settings={"embedding_bits": 8}))
    model.add_adapter("head", config(target_modules=["lm_head"]))
    return True


@row(modes=("full", "scales", "lora"), refused="get_peft_model")
def transformers_add_adapter(side):
    side.load().add_adapter(config())
    return True


@row(modes=("full", "scales", "lora"), refused="PeftModel.from_pretrained")
def transformers_load_adapter(side):
    side.load().load_adapter(learnt(side))
    return True
