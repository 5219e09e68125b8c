"""What we learn from transformers without a public route. These fail when transformers changes it."""

import copy
import inspect
import pickle

import pytest
from torch import nn
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback
from transformers.quantizers import AutoHfQuantizer

from hf_qat import QATConfig
from hf_qat.errors import QATError
from hf_qat.integrations.transformers.call_stack import running_handler, running_trainer
from hf_qat.integrations.transformers.trainer import read_ahead
from hf_qat.integrations.transformers.trainer_hub import PushMixin
from tests import tiny


def test_a_callback_finds_its_trainer_and_its_handler(tmp_path):
    seen = []

    class Asking(TrainerCallback):
        def on_train_begin(self, *args, **context):
            seen.append((running_trainer(), running_handler()))

        on_init_end = on_train_begin

    arguments = tiny.arguments(tmp_path, max_steps=1)
    trainer = Trainer(tiny.build("llama"), arguments, train_dataset=tiny.dataset(), callbacks=[Asking])
    trainer.train()
    assert seen == [(trainer, trainer.callback_handler)] * 2
    assert running_trainer() is None and running_handler() is None


def test_a_trainer_is_noticed_when_it_asks_the_quantizer(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "_move_model_to_device", lambda *args: None)
    assert isinstance(Trainer(prepare(), tiny.arguments(tmp_path)), PushMixin)


def test_a_trainer_is_noticed_when_it_moves_a_quantized_layer(prepare, tmp_path):
    assert isinstance(Trainer(nn.Sequential(prepare().model.layers[0]), tiny.arguments(tmp_path)), PushMixin)
    assert type(Trainer(tiny.build("llama"), tiny.arguments(tmp_path))) is Trainer


def test_a_trainer_takes_its_batches_from_where_we_hand_them_back(tmp_path):
    model, seen = tiny.build("llama"), []
    model.model.embed_tokens.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    trainer = Trainer(model, tiny.arguments(tmp_path, max_steps=1), train_dataset=tiny.dataset())
    read_ahead(trainer, [{"input_ids": tiny.tokens(), "labels": tiny.tokens()}], lambda batch: True)
    trainer.train()
    tiny.assert_same(seen, [tiny.tokens()])


def test_a_trainer_still_has_the_private_methods_that_pushing_uses():
    assert inspect.signature(Trainer._push_from_checkpoint) == inspect.signature(
        PushMixin._push_from_checkpoint
    )
    assert "self._push_from_checkpoint(" in inspect.getsource(Trainer._save_checkpoint)
    assert "self.push_in_progress" in inspect.getsource(Trainer._finish_current_push)
    assert "_internal_call" in inspect.signature(Trainer.save_model).parameters


def test_the_quantizer_learns_the_options_of_from_pretrained(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path / "inner", variant="fp32")
    hub_options = {"token": "secret", "cache_dir": str(tmp_path / "cache"), "local_files_only": True}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, subfolder="inner", variant="fp32", quantization_config=QATConfig(), **hub_options
    )
    source = model.hf_quantizer.source
    assert (source.subfolder, source.variant, source.folder) == ("inner", "fp32", tmp_path / "inner")
    assert source.hub_options == hub_options


def test_transformers_lets_us_refuse_a_merge_of_quantization_configs():
    merge = AutoHfQuantizer.merge_quantization_configs
    with pytest.raises(QATError, match="cannot replace that of a model that hf_qat saved"):
        merge(QATConfig(bits=8).to_dict(), QATConfig(bits=4))
    with pytest.raises(QATError, match=r"another tool \(awq\)"):
        merge({"quant_method": "awq"}, QATConfig())
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        assert merge(QATConfig(bits=8).to_dict(), QATConfig(bits=8)).bits == 8


def test_a_config_and_its_copies_know_which_fields_were_given():
    config = QATConfig(4, symmetric=True)
    for each in config, copy.deepcopy(config), pickle.loads(pickle.dumps(config)):
        assert each.asked() == {"bits": 4, "symmetric": True}
    assert next(iter(inspect.signature(QATConfig).parameters)) == "bits"
