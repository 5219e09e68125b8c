"""The recipe's loss on chats, against a plain loop over one chat at a time."""

import re
import shutil
from collections import ChainMap

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoModelForCausalLM

from hf_qat.recipe import BaselineJob, Job, parse_settings
from tests import tiny
from tests.data.samples import chat, write

CHATS = [chat(f"Q{n}:" + "why " * (n % 5), "so " * (1 + n * 5 % 7)) for n in range(16)]
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def plain_loss(model, teacher, chats, weight, smoothing=0.0):
    tokenizer, total, count = tiny.chat_tokenizer(), 0, 0
    for messages in chats:
        ids = torch.tensor(tokenizer(tokenizer.apply_chat_template(messages, tokenize=False))["input_ids"])
        reply = len(messages[1]["content"]) + 1
        counted = len(ids) - 1 if weight == 1 else reply
        ours, theirs = (
            each(ids[None]).logits[0, -counted - 1 : -1].log_softmax(-1) for each in (model, teacher)
        )
        own = cross_entropy(ours, ids[-counted:], reduction="sum", label_smoothing=smoothing)
        total += weight * kl_div(ours, theirs.detach(), reduction="sum", log_target=True) + (1 - weight) * own
        count += counted
    return total / count


def chats_in(rows):
    text = "".join(tiny.tokenizer().decode(rows[index]["input_ids"]) for index in range(len(rows)))
    return [CHATS[int(number)] for number in set(re.findall(r"Q(\d+):", text))]


@pytest.mark.parametrize(
    ("kind", "architecture", "weight", "flags"),
    [
        (Job, "llama", 0, "--gradient_accumulation_steps 16 --label_smoothing_factor 0.1"),
        (Job, "gpt2", 0.3, "--gradient_accumulation_steps 3 --distill_weight 0.3"),
        (Job, "qwen3_5_text", 0, "--gradient_accumulation_steps 3"),
        (Job, "llama", 1, "--gradient_accumulation_steps 3"),
        (BaselineJob, "llama", 0, "--gradient_accumulation_steps 3"),
    ],
    ids=["llama", "gpt2-guided", "hybrid", "distilled", "float"],
)
def test_the_loss_is_that_of_one_chat_at_a_time(kind, architecture, weight, flags, source, tmp_path):
    changes = {"max_position_embeddings": 128, **(NO_DROPOUT if architecture == "gpt2" else {})}
    folder = shutil.copytree(source(architecture, **changes), tmp_path / "model")
    tiny.chat_tokenizer().save_pretrained(folder)
    data = write(tmp_path / "a.jsonl", [{"messages": each} for each in CHATS])
    objective, smoothing = "distill" if weight == 1 else "finetune", 0.1 * ("smoothing" in flags)
    words = f"--model_name_or_path {folder} --output_dir {tmp_path / 'out'} --train_file {data} --bf16 false "
    words += f"--objective {objective} --per_device_train_batch_size 3 --max_steps 1 --logging_steps 1 "
    words += f"--eval_strategy steps --eval_steps 1 --per_device_eval_batch_size 1 --warmup_steps 1 {flags}"
    teacher = AutoModelForCausalLM.from_pretrained(folder)
    with kind(parse_settings(words.split())) as job:
        training, held_out = job.prepare_data()
        job.train(model := job.load_model(), training, held_out)  # its one step has a rate of 0
        logged = dict(ChainMap(*job.context.output.progress["log_history"]))

    model.zero_grad()
    (expected := plain_loss(model, teacher, chats_in(training), weight, smoothing)).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])
    assert logged["loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert logged["grad_norm"] == pytest.approx(float(norm), rel=2e-3)
    if weight < 1:
        scored = plain_loss(model, teacher, chats_in(held_out), weight, smoothing)
        assert logged["eval_loss"] == pytest.approx(scored.item(), abs=1e-4)
