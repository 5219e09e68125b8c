"""Each private name that we use still means what it did. These fail when a library changes it."""

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, LlamaForCausalLM, Trainer
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from hf_qat.integrations import private_names
from tests import tiny


def test_a_meta_model_takes_the_options_of_from_config():
    config = tiny.build("llama").config
    model = private_names.meta_model(LlamaForCausalLM, config, dtype=torch.half, attn_implementation="eager")
    assert {(each.device.type, each.dtype) for each in model.parameters()} == {("meta", torch.half)}
    assert private_names.attention_implementation(model.config) == "eager"
    model.set_attn_implementation("sdpa")
    assert private_names.attention_implementation(model.config) == "sdpa"


class Particular(LlamaForCausalLM):
    _keep_in_fp32_modules_strict = ("input_layernorm",)
    _keys_to_ignore_on_save = ("model.norm.weight",)


def test_transformers_keeps_in_fp32_and_leaves_unsaved_what_the_accessors_name(source, tmp_path):
    model = Particular.from_pretrained(source("llama-untied"), dtype=torch.bfloat16)
    wide = {name.split(".")[-2] for name, each in model.named_parameters() if each.dtype == torch.float32}
    assert set(private_names.strict_fp32_modules(model)) == wide == {"input_layernorm"}
    model.save_pretrained(tmp_path)
    unsaved = model.state_dict().keys() - load_file(tmp_path / "model.safetensors").keys()
    assert set(private_names.keys_ignored_on_save(model)) == unsaved == {"model.norm.weight"}


def test_loading_reports_no_key_that_the_model_ignores(source):
    class Edited(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.added, self.model.norm = nn.Linear(2, 2), nn.Identity()
            self._keys_to_ignore_on_load_missing = {r"added\.weight"}
            self._keys_to_ignore_on_load_unexpected = {r"model\.norm\."}

    _, report = Edited.from_pretrained(source(), output_loading_info=True)
    assert (set(report["missing_keys"]), set(report["unexpected_keys"])) == ({"added.bias"}, set())


def test_a_model_ties_the_weights_that_it_lists():
    model = tiny.build("llama")
    assert model.get_expanded_tied_weights_keys() == {"lm_head.weight": "model.embed_tokens.weight"}
    model._tied_weights_keys, model.lm_head.weight = {}, nn.Parameter(model.lm_head.weight.clone())
    model.tie_weights()
    assert model.lm_head.weight is not model.model.embed_tokens.weight


def test_only_the_given_weight_conversions_are_reverted(source):
    model = AutoModelForCausalLM.from_pretrained(source("mixtral"))

    def reverted(conversions):
        view = private_names.with_weight_conversions(model, conversions)
        return revert_weight_conversion(view, model.state_dict()).keys()

    on_disk = load_file(f"{source('mixtral')}/model.safetensors").keys()
    assert reverted(get_model_conversion_mapping(model, add_legacy=False)) == on_disk
    assert reverted([]) == model.state_dict().keys() != on_disk


def test_an_experts_gate_is_the_one_of_its_forward_pass():
    experts, hidden = tiny.build("gpt_oss").model.layers[0].mlp.experts, torch.randn(3, 64)
    gated = private_names.expert_gate(experts)(
        hidden @ experts.gate_up_proj[0] + experts.gate_up_proj_bias[0]
    )
    expected = experts(hidden, torch.zeros(3, 1, dtype=torch.long), torch.ones(3, 1))
    torch.testing.assert_close(gated @ experts.down_proj[0] + experts.down_proj_bias[0], expected)


def test_the_norm_after_an_expert_is_applied():
    modeling = pytest.importorskip("transformers.models.muse_spark.modeling_muse_spark")
    config = modeling.MuseSparkTextConfig()
    with torch.device("meta"):
        experts = modeling.MuseSparkExperts(config)
    experts.post_expert_norm = nn.Tanh()
    outputs = private_names.apply_post_expert_norm(
        experts, torch.ones(1, 2), torch.zeros(1, dtype=torch.long)
    )
    assert experts.has_post_expert_norm and outputs.equal(torch.ones(1, 2).tanh())


def test_a_trainers_batch_size_is_that_of_its_loader(tmp_path):
    trainer = Trainer(tiny.build("llama"), tiny.arguments(tmp_path), train_dataset=tiny.dataset())
    assert private_names.train_batch_size(trainer) == len(
        next(iter(trainer.get_train_dataloader()))["labels"]
    )


def test_a_missing_file_can_be_asked_for_without_an_error(tmp_path):
    assert private_names.cached_file_if_present(tmp_path, "model.safetensors") is None


def test_a_fingerprint_follows_the_contents():
    first, same, other = (private_names.dataset_fingerprint(Dataset.from_dict({"n": [n]})) for n in (1, 1, 2))
    assert first == same != other


@pytest.mark.parametrize("is_parameter", [False, True])
def test_a_tensor_subclass_can_count_as_a_parameter(is_parameter):
    tensor = torch.ones(1).as_subclass(type("Own", (torch.Tensor,), {}))
    private_names.mark_as_parameter(tensor, is_parameter)
    assert isinstance(tensor, nn.Parameter) == is_parameter


def test_a_version_counter_sees_writes_in_place():
    before = private_names.version_counter(tensor := torch.ones(2))
    assert private_names.version_counter(tensor.add_(1)) > before


def test_trees_are_walked_through_their_containers():
    tree = ([1, "a"], {"key": 2})
    assert private_names.tree_map_only(int, lambda number: -number, tree) == ([-1, "a"], {"key": -2})
    assert private_names.tree_leaves(tree) == [1, "a", 2]


def test_the_compiler_makes_a_variant_for_each_float_up_to_the_limit():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    scaled = torch.compile(lambda x, factor: factor * x, backend=backend, dynamic=True)
    with private_names.specializing(2):
        for factor in (2.5, 3.5, 4.5):
            scaled(torch.ones(2), factor)
    assert len(graphs) == 2


def test_a_failing_compiler_raises_the_compile_error():
    with pytest.raises(private_names.compile_error()):
        torch.compile(lambda x: 3 * x, backend=lambda graph, inputs: 1 / 0)(torch.ones(2))
