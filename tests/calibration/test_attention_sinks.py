import json

import pytest
import torch
from transformers import AutoModelForCausalLM, MambaConfig, MambaForCausalLM

from hf_qat import QATConfig, calibrate
from hf_qat.calibration import calibrate as driver
from hf_qat.calibration.attention_sinks import with_short_sequences
from hf_qat.calibration.batches import collect
from hf_qat.cli import main
from tests import tiny


def added_sequences(model, batches):
    data = collect(model, batches, 1 << 20)
    return [
        row
        for batch in with_short_sequences(model, data)[len(data) :]
        for row in batch.inputs["input_ids"].tolist()
    ]


def test_first_tokens_that_open_no_sequence_are_served_better(tmp_path, monkeypatch):
    original, text = tiny.build("gpt2"), tiny.tokens(128, 64)
    original.transformer.wpe.weight.detach()[1:] += torch.randn(64)  # sets the first position apart
    original.save_pretrained(tmp_path)
    text[:, 0] = text[:, 0] % 2 + 1

    def kl_at_the_first_token():
        model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=QATConfig(bits=3))
        calibrate(model, [text])
        return tiny.kl(original, model, torch.arange(3, tiny.VOCABULARY).unsqueeze(-1))

    with_them = kl_at_the_first_token()
    monkeypatch.setattr(driver, "with_short_sequences", lambda model, data, _: data)
    assert with_them < 0.4 * kl_at_the_first_token()


def test_short_sequences_are_pieces_of_the_text_that_each_open_differently():
    text, mask = tiny.tokens(16, 64), (torch.arange(64) >= 16).long().expand(16, 64)
    rows = added_sequences(tiny.build("llama"), [{"input_ids": text, "attention_mask": mask}])
    pieces = [row[start : start + 4] for row in text.tolist() for start in range(16, 61)]
    assert len({row[0] for row in rows}) == len(rows) == 16 * 48 // 8 // 4
    assert all(row in pieces for row in rows)


@pytest.mark.parametrize(
    ("tokenizer", "has_them"), [(tiny.chat_tokenizer, True), (tiny.bos_tokenizer, False)]
)
def test_distilling_on_chats_serves_plain_text_that_has_no_bos(tokenizer, has_them, tmp_path, monkeypatch):
    tiny.build("llama", num_hidden_layers=1).save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    rows = (json.dumps({"prompt": "Well?", "response": text}) for text in tiny.sentences(12))
    (tmp_path / "chats.jsonl").write_text("\n".join(rows))
    added = []

    def noting(model, data, *options):
        widened = with_short_sequences(model, data, *options)
        added.append(len(widened) > len(data))
        return widened

    monkeypatch.setattr(driver, "with_short_sequences", noting)
    monkeypatch.chdir(tmp_path)
    flags = ["--model_name_or_path=model", "--train_file=chats.jsonl", "--output_dir=out"]
    main(["train", *flags, "--max_new_tokens=2"])
    assert added == [has_them]


@pytest.mark.parametrize("reason", ["one opening token", "encoder", "recurrent", "other inputs", "too short"])
def test_none_are_added_where_they_would_not_serve(reason):
    model, batch = tiny.build("bert" if reason == "encoder" else "gpt2"), {"input_ids": tiny.tokens(16, 64)}
    if reason == "one opening token":
        batch["input_ids"][:, 0] = 0
    elif reason == "recurrent":
        model = MambaForCausalLM(MambaConfig(vocab_size=tiny.VOCABULARY, hidden_size=32, num_hidden_layers=1))
    elif reason == "other inputs":
        batch["token_type_ids"] = torch.zeros(16, 64, dtype=torch.long)
    elif reason == "too short":
        batch["input_ids"] = tiny.tokens(16, 3)
    assert added_sequences(model, [batch]) == []
