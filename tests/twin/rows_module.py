"""What people do to an `nn.Module`."""

import copy
import io

import torch
from torch import nn
from torch.nn.utils import prune

from tests import tiny
from tests.twin.observing import is_calibrated, is_saved_as_it_is, small, trained
from tests.twin.table import FULL_WIDTH, MLP_WIDTH, SMALL, TWO_BLOCKS, WIDTH, row

EDITED = "cannot be resized, replaced or edited"


def up_proj(model):
    return model.model.layers[0].mlp.up_proj


def descend(model, rows=None, steps=2):
    rows = tiny.tokens() if rows is None else rows
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3)
    for _ in range(steps):
        model.train()(input_ids=rows, labels=rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@row(cases={"deepcopy": copy.deepcopy, "pickle": pickled})
def a_copy_is_independent(side, duplicate):
    model = small(side, "gemma", embedding_bits=8)
    clone, before = duplicate(model), tiny.logits(model)
    tiny.disturb(model)
    return tiny.logits(clone), tiny.logits(clone).equal(before), is_saved_as_it_is(side, clone)


@row(
    cases={
        "bfloat16": lambda model: model.to(torch.bfloat16),
        "half": lambda model: model.half(),
        "float": lambda model: model.float(),
        "there_and_back": lambda model: model.bfloat16().float(),
        "cpu": lambda model: model.cpu().share_memory(),
    }
)
def cast(side, convert):
    model = convert(small(side))
    return model.dtype, model(tiny.tokens()).logits


@row(cases={"copied": False, "assigned": True})
def state_dict_from_before_training(side, assign):
    model = small(side)
    start = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    before = tiny.logits(model)
    side.trainer(model).train()
    model.load_state_dict(start, assign=assign)
    was_restored, was_taken_for_calibrated = (
        tiny.logits(model).equal(before),
        side.mode and is_calibrated(model),
    )
    return was_restored, bool(was_taken_for_calibrated), trained(side.trainer(model))


@row()
def state_dict_into_a_fresh_model(side):
    model, fresh = small(side), small(side)
    side.trainer(model, {"learning_rate": 0.0}).train()
    fresh.load_state_dict(model.state_dict())
    return tiny.logits(fresh).equal(tiny.logits(model)), is_calibrated(fresh)


@row(refused="not a QAT checkpoint")
def state_dict_of_a_float_model(side):
    side.load().load_state_dict(tiny.build("llama", seed=1, **SMALL).state_dict())


@row()
def hooks(side):
    model, seen = small(side), []
    up_proj(model).register_forward_pre_hook(lambda module, args: (2 * args[0],))
    up_proj(model).register_forward_hook(lambda module, args, output: seen.append(output))
    up_proj(model).register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    model.enable_input_require_grads()
    model(input_ids=tiny.tokens(), labels=tiny.tokens()).loss.backward()
    return seen


@row()
def reading_a_weight(side):
    weight = up_proj(small(side)).weight
    copied = weight.detach().clone().mul_(2)
    with torch.inference_mode():
        product = torch.ones(1, WIDTH) @ weight.T
    return (
        weight.shape,
        weight.data[3],
        copied,
        product,
        torch.tensor(weight.detach().numpy()),
        weight.norm().item(),
    )


@row(modes=["full"])
def reading_a_gradient(side):
    model = side.load(size=FULL_WIDTH)
    model(input_ids=tiny.tokens(), labels=tiny.tokens()).loss.backward()
    return up_proj(model).weight.grad


@row(modes=["full"], refused="would never run")
def hooking_a_weight(side):
    up_proj(small(side)).weight.register_hook(torch.zeros_like)


def fill_a_row(layer):
    layer.weight.data[5] = layer.weight.data.mean(0)


def add_to_a_slice(layer):
    with torch.no_grad():
        layer.weight[:2] += 1


@row(
    refused=EDITED,
    cases={
        "row": fill_a_row,
        "slice": add_to_a_slice,
        "zeros": lambda layer: nn.init.zeros_(layer.weight),
        "normal": lambda layer: nn.init.normal_(layer.weight),
        "view": lambda layer: layer.weight.detach().T[0].copy_(torch.tensor(0.0)),
        "out": lambda layer: torch.mul(layer.weight.data, 2, out=layer.weight.data),
        "data": lambda layer: setattr(layer.weight, "data", torch.zeros(layer.weight.shape)),
        "parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(layer.weight.shape))),
        "reset": lambda layer: layer.reset_parameters(),
        "parametrization": nn.utils.parametrizations.weight_norm,
        "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    },
)
def editing_a_quantized_weight(side, edit):
    edit(small(side, embedding_bits=8).get_input_embeddings())


@row(modes=["full"])
def an_edit_that_changes_nothing(side):
    model = small(side)
    up_proj(model).weight.data.clamp_(-100, 100)
    return tiny.logits(model)


@row()
def editing_a_float_weight(side):
    model = small(side)
    fill_a_row(model.get_input_embeddings())
    nn.init.ones_(model.model.norm.weight)
    return trained(side.trainer(model)), is_saved_as_it_is(side, model)


@row(
    cases={
        "module": lambda layer: layer.requires_grad_(False),
        "weight": lambda layer: setattr(layer.weight, "requires_grad", False),
    }
)
def freezing(side, freeze):
    model = small(side)
    freeze(up_proj(model))
    layers = up_proj(model), model.model.layers[0].mlp.down_proj
    before = [layer.weight.detach().clone() for layer in layers]
    descend(model, steps=8)
    return [
        (layer.weight.requires_grad, layer.weight.equal(old))
        for layer, old in zip(layers, before, strict=True)
    ]


@row()
def unfreezing_everything(side):
    model = small(side, symmetric=False).requires_grad_(True)
    side.trainer(model).train()
    for parameter in model.parameters():
        parameter.requires_grad = True
    grids = {
        key: each.clone() for key, each in model.state_dict().items() if "base_scale" in key or "zero" in key
    }
    result = trained(side.trainer(model, {"weight_decay": 0.1}))
    return result, all(model.state_dict()[key].equal(each) for key, each in grids.items())


@row(cases={"tied": "llama", "untied": "llama-untied"})
def new_tokens_are_learned(side, architecture):
    model = small(side, architecture)
    model.resize_token_embeddings(260, mean_resizing=False)
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    before = [table.weight[258].clone() for table in tables]
    descend(model, tiny.tokens().index_fill(1, torch.tensor([3]), 258))
    moved = [
        float((table.weight[258] - old).detach().abs().max())
        for table, old in zip(tables, before, strict=True)
    ]
    return moved, is_saved_as_it_is(side, model)


@row()
def a_resized_head_is_used_as_it_is_saved(side):
    model = small(side, "llama-untied", torch.bfloat16)
    model.resize_token_embeddings(pad_to_multiple_of=64)
    descend(model)
    return side.mode is None or is_saved_as_it_is(side, model)


@row(refused=EDITED)
def resizing_a_quantized_table(side):
    small(side, embedding_bits=8).resize_token_embeddings(260)


@row(cases={"float": None, "quantized": 8})
def resizing_to_the_same_size_and_tying(side, bits):
    model = small(side, embedding_bits=bits)
    learned = [each.requires_grad for each in model.parameters()]
    model.resize_token_embeddings(tiny.VOCABULARY)
    model.tie_weights()
    model.init_weights()  # leaves loaded weights alone
    is_unchanged = learned == [each.requires_grad for each in model.parameters()]
    descend(model)
    return (
        is_unchanged,
        model.lm_head.weight.equal(model.model.embed_tokens.weight),
        is_saved_as_it_is(side, model),
    )


@row()
def replacing_the_head(side):
    model = small(side, "llama-untied")
    torch.manual_seed(0)
    model.lm_head = nn.Linear(WIDTH, tiny.VOCABULARY, bias=False)
    before = model.lm_head.weight.clone()
    return trained(side.trainer(model)), model.lm_head.weight.equal(before), is_saved_as_it_is(side, model)


@row(refused="up_proj was replaced after loading", cases={"training": True, "saving": False})
def replacing_a_quantized_layer(side, trains):
    model = small(side)
    model.model.layers[0].mlp.up_proj = nn.Linear(WIDTH, MLP_WIDTH, bias=False)
    side.trainer(model).train() if trains else model.save_pretrained(side.folder)


@row(cases={"dropped": [1], "repeated": [0, 1, 1]})
def changing_the_blocks(side, kept):
    model = side.load(settings={"modules_to_not_convert": ["layers.1.mlp.down_proj"]}, size=TWO_BLOCKS)
    model.model.layers = nn.ModuleList(copy.deepcopy(model.model.layers[index]) for index in kept)
    model.config.num_hidden_layers = len(kept)
    for index, block in enumerate(model.model.layers):
        block.self_attn.layer_idx = index
    return trained(side.trainer(model)), is_saved_as_it_is(side, model)


@row(modes=["full", "lora"])
def compiling(side):
    model = small(side, embedding_bits=8, modules_to_not_convert=["self_attn"])  # each layer is traced anew
    loss = torch.compile(model, backend="eager", fullgraph=True)(tiny.tokens(), labels=tiny.tokens()).loss
    loss.backward()
    return loss, model.model.norm.weight.grad
