import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_qat.cli import main
from tests import tiny

CASES = [
    ("--model_name_or_path ./missing", "does not exist"),
    ("--model_name_or_path nobody/nothing", "neither a folder nor reachable"),
    ("--model_name_or_path foreign", "already quantized by another tool (gptq)"),
    ("--model_name_or_path no-tokenizer", "tokenizer"),
    ("--model_name_or_path no-weights", "no weights"),
    ("--model_name_or_path adapter", "merge_and_unload"),
    ("--model_name_or_path adapted", "merge_and_unload"),
    ("--model_name_or_path pointer", "model.safetensors is a Git LFS pointer"),
    ("--model_name_or_path tokenizer-pointer", "tokenizer.json is a Git LFS pointer"),
    ("--model_name_or_path cut-bin", "pytorch_model.bin cannot be read"),
    ("--model_name_or_path cut", "model.safetensors cannot be read"),
    ("--model_name_or_path nan", "model.norm.weight of nan holds NaN or infinity"),
    ("--teacher nan", "model.norm.weight of nan holds NaN or infinity"),
    ("--model_name_or_path narrower", "only 250 rows"),
    ("--model_name_or_path deep", "config.json is nested"),
    ("--model_name_or_path less-deep", "config.json is nested"),
    ("--model_name_or_path deep-card", "README.md is nested"),
    ("--model_name_or_path own-code", "--trust_remote_code"),
    ("--model_name_or_path \x1b[2J/b/c", r"folder \x1b[2J/b/c does not exist"),
    ("--model_revision v2", "has no revisions"),
    ("--subfolder nowhere", "nowhere holds no config.json"),
    ("--attn_implementation nothing", "--attn_implementation"),
    ("--teacher ./missing", "does not exist"),
    ("--teacher wider", "another vocabulary"),
    ("--train_file missing.txt", "missing.txt does not exist"),
    ("--eval_file missing.txt", "missing.txt does not exist"),
    ("--train_file short.txt", "one training sequence and one held-out sequence"),
    ("--train_file broken.jsonl", "broken.jsonl, line 2 is not valid JSON"),
    ("--dataset_name nobody/nothing", "--dataset_name"),
    ("--train_file short.txt --dataset_name x", "keep one"),
    ("--objective finetune", "needs data"),
    ("--config missing.yaml", "cannot be read"),
    ("--config typo.yaml", "unknown key 'learning_rat': use learning_rate"),
    ("--config broken.yaml", "not valid YAML"),
    ("--bitz 4", "use --bits"),
    ("--bits 7", "use 2, 3, 4, 5, 6 or 8"),
    ("--signed_scales --target gptq", "train with signed_scales=False"),
    ("--bits four", "--bits"),
    ("--group_size 48", "does not divide the 64 inputs"),
    ("--modules_to_not_convert nothing", "matches no module"),
    ("--max_length 65", "at most 64"),
    ("--train_tokens 10", "raise --train_tokens"),
    ("--train_tokens 512 --calibration_tokens 513", "a part of --train_tokens"),
    ("--calibration_tokens 0", "positive"),
    ("--cache_teacher false --dataloader_num_workers 1", "drop --dataloader_num_workers"),
    ("--train_tokens 1e13", "lower --train_tokens"),
    ("--max_size large", "not a size"),
    ("--max_size 10kB", "MB, or add --embedding_bits 4"),
    ("--max_minutes 0.00001", "too short"),
    ("--max_minutes 5 --train_tokens 512", "keep one"),
    ("--bits 8 --max_size 1GB", "add --group_size"),
    ("--model_name_or_path encoder", "not a causal language model"),
    ("--report_to nowhere", "unknown or not installed"),
    ("--optim lomo", "lomo"),
    ("--load_best_model_at_end --metric_for_best_model accuracy", "only metric"),
    ("--label_smoothing_factor 0.1", "no labels to smooth"),
    ("--hub_model_id me/model", "without --push_to_hub"),
    ("--learning_rate 0", "positive"),
    ("--scale_learning_rate -1", "positive"),
    ("--hub_strategy end", "has no effect"),
    ("--resume_from_checkpoint occupied", "not a checkpoint"),
    ("--output_dir occupied", "holds something else"),
    ("--output_dir occupied --overwrite_output_dir", "holds something else"),
    ("--output_dir model", "also an input"),
    ("--output_dir short.txt/out", "is a file"),
]


@pytest.fixture
def workplace(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_QAT_CACHE", str(tmp_path / "cache"))
    damaged = ("adapted", "pointer", "tokenizer-pointer", "cut", "nan", "deep", "less-deep", "deep-card")
    for name in ("model", "foreign", "own-code", *damaged):
        shutil.copytree(source(), name)
    shutil.copytree(source(vocab_size=250), "narrower")
    shutil.copytree(source(), "cut-bin", ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file("model/model.safetensors")
    torch.save(weights, "cut-bin/pytorch_model.bin")
    for file in "cut-bin/pytorch_model.bin", "cut/model.safetensors":
        os.truncate(file, 10_000)
    save_file({**weights, "model.norm.weight": torch.full((64,), torch.nan)}, "nan/model.safetensors")
    Path("adapter").mkdir()
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    shutil.copytree(source(), "no-tokenizer", ignore=shutil.ignore_patterns("tokenizer*"))
    shutil.copytree(source(), "no-weights", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copytree(source(vocab_size=tiny.VOCABULARY + 7), "wider")
    shutil.copytree(source("bert"), "encoder")
    config = json.loads(Path("foreign/config.json").read_text())
    Path("occupied").mkdir()
    Path("cache").mkdir()
    for name, content in {
        "foreign/config.json": json.dumps(
            {**config, "quantization_config": {"quant_method": "gptq", "bits": 4}}
        ),
        "adapter/adapter_config.json": "{}",
        "adapted/adapter_config.json": "{}",
        "pointer/model.safetensors": pointer,
        "tokenizer-pointer/tokenizer.json": pointer,
        "deep/config.json": json.dumps(config)[:-1] + ', "a": ' + "[" * 5000 + "]" * 5000 + "}",
        "less-deep/config.json": json.dumps(config)[:-1] + ', "a": ' + "[" * 600 + "]" * 600 + "}",
        "deep-card/README.md": "---\na: " + "[" * 5000 + "]" * 5000 + "\n---\n",
        "own-code/config.json": json.dumps(
            {**config, "model_type": "own", "auto_map": {"AutoConfig": "a.B"}}
        ),
        "occupied/thesis.txt": "years of work",
        "short.txt": "Too short.",
        "broken.jsonl": '{"text": "a"}\n{"text": \n',
        "typo.yaml": "learning_rat: 1e-5",
        "broken.yaml": "bits: [4",
    }.items():
        Path(name).write_text(content)
    return lambda: {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}


@pytest.mark.parametrize(("flags", "message"), CASES)
def test_bad_input_gets_one_line_and_changes_nothing(flags, message, workplace, capsys):
    before = workplace()
    capsys.readouterr()
    with pytest.raises(SystemExit) as ending:
        main(["train", "--model_name_or_path", "model", "--output_dir", "out", *flags.split()])
    assert ending.value.code == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert workplace() == before
