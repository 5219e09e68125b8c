import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, GPT2Config, LlamaConfig

from benchmarks.shapes import LLAMA_8B, QWEN3_30B_A3B
from hf_qat.cli import main
from hf_qat.errors import QATError
from hf_qat.integrations.transformers.language_model import open_skeleton
from hf_qat.integrations.transformers.offloaded import Offloading, load_teacher
from hf_qat.layers.base import find_blocks
from hf_qat.layers.offloading import is_offloaded
from hf_qat.recipe import Job, memory, parse_settings
from hf_qat.recipe.data import Corpus
from hf_qat.recipe.footprint import Streaming
from hf_qat.serialization.folder import read_manifest
from hf_qat.serialization.source import Source
from hf_qat.training import sequence_trainer
from tests import tiny


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """For a folder with nothing but the config of a 1.3B model."""
    GPT2Config(n_layer=24, n_embd=2048, n_head=16, n_positions=2048).save_pretrained(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=2**50))

    def run(gibibytes, *flags):
        monkeypatch.setattr(memory, "available_memory", lambda device: gibibytes * 2**30)
        main(["plan", "--model_name_or_path", str(tmp_path), "--use_cpu", "--embedding_bits=4", *flags])
        return capsys.readouterr().out

    return run


def train(source, folder, *flags):
    words = ["--model_name_or_path", source(), "--output_dir", folder, "--train_tokens", 512, *flags]
    main(["train", "--max_length=32", *map(str, words)])


def test_less_memory_gives_up_time_before_quality(plan):
    chosen = {size: re.search("would use (.*), and", plan(size))[1] for size in (80, 18, 8)}
    assert "full --optim adamw_torch_fused --gradient_checkpointing false" in chosen[80]
    assert "full --optim adamw_torch_8bit" in chosen[18]
    assert "--train_mode lora" in chosen[8]
    assert "Saved weights: 680." in plan(80)


def test_an_update_keeps_its_rows_when_memory_is_short(source, tmp_path, monkeypatch):
    monkeypatch.setattr(memory.MemoryPlan, "fits", lambda _, setup: setup.batch_rows == 1)
    flags = ["--model_name_or_path", source(), "--output_dir", str(tmp_path), "--max_length=64", "--use_cpu"]
    settings = Job(parse_settings([*flags, "--gradient_accumulation_steps=4"])).settings.training
    assert (settings["per_device_train_batch_size"], settings["gradient_accumulation_steps"]) == (1, 64)
    with pytest.raises(QATError, match="--per_device_train_batch_size 1 --gradient_accumulation_steps 8"):
        Job(parse_settings([*flags, "--per_device_train_batch_size=8", "--num_train_epochs=1"]))


def test_a_job_that_cannot_fit_is_refused_with_settings_that_do(plan, capsys):
    with pytest.raises(SystemExit):
        plan(8, "--train_mode", "full")
    advice = re.search(r"has 8.0 GiB: use (.*)\.", capsys.readouterr().err)[1]
    assert f"would use {advice}" in plan(8, *advice.split())
    with pytest.raises(SystemExit):
        plan(1)
    assert "more memory" in capsys.readouterr().err


def test_the_recipe_runs_what_it_chose(source, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(
        memory.MemoryPlan, "fits", lambda _, setup: setup.train_mode == "lora" and setup.checkpointing
    )
    train(source, tmp_path)
    assert "using --train_mode lora" in caplog.text
    manifest, record = read_manifest(tmp_path), json.loads((tmp_path / "run.json").read_text())
    assert (manifest.settings["train_mode"], manifest.base_model) == ("lora", Path(source()).name)
    assert record["kept"] != "round-to-nearest" and (tmp_path / "tokenizer.json").exists()


def test_a_full_disk_is_seen_before_any_work(source, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(SystemExit):
        train(source, tmp_path / "out")
    assert "HF_QAT_CACHE" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_running_out_of_memory_names_settings_and_keeps_the_checkpoint(source, tmp_path, monkeypatch, capsys):
    class Starving(sequence_trainer.SequenceTrainer):
        def training_step(self, *args):
            if self.state.global_step == 3:
                torch.empty(2**60, dtype=torch.uint8)
            return super().training_step(*args)

    flags = ["--max_steps", 4, "--save_steps", 2]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(sequence_trainer, "SequenceTrainer", Starving)
        train(source, tmp_path, *flags)
    assert "--per_device_train_batch_size" in capsys.readouterr().err
    train(source, tmp_path, *flags, "--resume_from_checkpoint", tmp_path / "checkpoint-2")
    assert (tmp_path / "model.safetensors").exists()


def test_an_option_that_the_device_lacks_is_refused(source, tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(source, tmp_path, "--use_cpu", "--tf32", "true")
    assert "tf32" in capsys.readouterr().err


@pytest.fixture
def plan_elsewhere(tmp_path, monkeypatch, capsys):
    """On a machine that has next to no memory or disk itself."""
    monkeypatch.setattr(memory, "available_memory", lambda device: 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))

    def run(architecture, shape, size, *flags):
        AutoConfig.for_model(architecture, **shape).save_pretrained(tmp_path)
        main(["plan", "--model_name_or_path", str(tmp_path), "--device_memory", size, *flags])
        return capsys.readouterr().out

    return run


def test_real_sizes_are_planned_for_another_machine(plan_elsewhere):
    for case in ("llama", LLAMA_8B, "24GiB"), ("qwen3_moe", QWEN3_30B_A3B, "79GiB"):
        said = plan_elsewhere(*case)
        assert "would use --train_mode lora" in said and "Host memory" in said and "Disk" in said
        assert float(re.search(r"about ([\d.]+) GiB", said)[1]) < 0.93 * int(case[2][:2])


def test_where_no_training_fits_it_only_calibrates_unless_training_was_asked_for(plan_elsewhere, capsys):
    deep = "llama", {**LLAMA_8B, "num_hidden_layers": 96}, "24GiB"
    said = plan_elsewhere(*deep)
    assert "--num_train_epochs 0" in said and "only calibrated" in said and "streamed" in said
    with pytest.raises(SystemExit):
        plan_elsewhere(*deep, "--learning_rate=1e-5")
    assert "drop --learning_rate and use --train_mode scales --num_train_epochs 0" in capsys.readouterr().err


def test_a_host_that_is_short_sends_the_blocks_to_disk_or_is_refused(tmp_path):
    LlamaConfig(**LLAMA_8B).save_pretrained(tmp_path)
    flags = [f"--model_name_or_path={tmp_path}", f"--output_dir={tmp_path}", "--device_memory=24GiB"]
    plan = memory.MemoryPlan(parse_settings(flags), open_skeleton(str(tmp_path)), is_elsewhere=True)
    setup = plan.choose()
    assert plan.streaming(setup).student and not plan.streaming(setup).on_disk
    plan.host = 16 * 2**30
    assert plan.streaming(setup).on_disk
    plan.host = 4 * 2**30
    with pytest.raises(QATError, match=r"on the host, which has 4\.0 GiB"):
        plan.setup_for_run(None)


def test_a_streamed_run_that_only_calibrates_saves_what_a_whole_one_does(
    source, tmp_path, monkeypatch, caplog
):
    train(source, tmp_path / "whole", "--num_train_epochs=0")
    monkeypatch.setattr(memory.MemoryPlan, "fits", lambda _, setup: not setup.trains)
    monkeypatch.setattr(
        memory.MemoryPlan, "streaming", lambda *_: Streaming(True, True, True, True, rounds=2)
    )
    train(source, tmp_path / "streamed", "--device_memory=2GiB")
    assert "only calibrated" in caplog.text and "wait on disk" in caplog.text
    whole, streamed = (
        json.loads((tmp_path / each / "run.json").read_text()) for each in ("whole", "streamed")
    )
    assert (streamed["kept"], streamed["settings"]["num_train_epochs"]) == ("calibrated", 0)
    assert streamed["weights"] == whole["weights"]
    assert streamed["results"][-1]["scores"]["kl"] == pytest.approx(
        whole["results"][-1]["scores"]["kl"], 1e-3
    )


def test_the_data_command_streams_a_teacher_that_does_not_fit(source, monkeypatch, capsys):
    offloaded, complete = [], Corpus.complete

    def watching(corpus, teacher, **options):
        offloaded.extend(map(is_offloaded, find_blocks(teacher).values()))
        return complete(corpus, teacher, **options)

    monkeypatch.setattr(Corpus, "complete", watching)
    monkeypatch.setattr(memory.MemoryPlan, "streaming", lambda *_: Streaming(True, on_disk=True, rounds=2))
    main(["data", f"--model_name_or_path={source()}", "--max_length=8", "--train_tokens=16"])
    assert offloaded == [True, True] and "Training: 2 sequences" in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--device_memory=24", "--device_memory=lots"])
def test_a_device_memory_that_is_no_size_is_refused(flag, source, tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(source, tmp_path, flag)
    assert "--device_memory" in capsys.readouterr().err


def test_calibrating_alone_refuses_the_flags_of_training(source, tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(source, tmp_path, "--num_train_epochs=0", "--learning_rate=1e-3")
    assert "--learning_rate has no effect" in capsys.readouterr().err


def test_the_plan_refuses_a_full_disk_of_this_machine(plan, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(SystemExit):
        plan(80)
    assert "HF_QAT_CACHE" in capsys.readouterr().err


def test_a_resumed_run_chooses_again_for_another_device_memory(source, tmp_path, monkeypatch):
    def batch_rows(size):
        flags = [f"--model_name_or_path={source()}", f"--output_dir={tmp_path}", f"--device_memory={size}"]
        with Job(parse_settings([*flags, "--max_length=64"])) as job:
            return job.context.setup.batch_rows

    assert batch_rows("4GiB") > 1
    monkeypatch.setattr(memory.MemoryPlan, "fits", lambda _, setup: setup.batch_rows == 1)
    assert batch_rows("4GiB") > 1 and batch_rows("2GiB") == 1


def test_a_saved_teacher_is_streamed_too(prepare, tmp_path):
    (model := prepare()).save_pretrained(tmp_path)
    teacher = load_teacher(Source.open(tmp_path), "lora", torch.device("cpu"), Offloading(rounds=2))
    assert all(map(is_offloaded, find_blocks(teacher).values()))
    torch.testing.assert_close(tiny.logits(teacher), tiny.logits(model))
