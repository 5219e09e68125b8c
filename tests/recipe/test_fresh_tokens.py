"""A budget that is split between calibration and training, and a teacher that runs beside the student."""

import gzip
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from hf_qat.cli import main
from hf_qat.data.sequences import TEACHER_HIDDEN_STATES
from hf_qat.layers.trainable import trainable_layers
from hf_qat.recipe import Job, budget, parse_settings
from tests import tiny
from tests.data.samples import jsonl

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def flags(source, tmp_path):
    def words(output, *more, architecture="llama-untied"):
        places = f"--model_name_or_path={source(architecture)}", f"--output_dir={tmp_path / output}"
        return [*places, "--use_cpu", "--bf16=false", "--max_length=16", "--bits=3", *map(str, more)]

    return words


def rows(batches):
    return {tuple(row) for batch in batches for row in batch["input_ids"].view(-1, 16).tolist()}


@pytest.mark.parametrize("architecture", ["llama-untied", "llama"])
@pytest.mark.slow("[llama]")
def test_training_gets_the_tokens_that_calibration_does_not(architecture, flags, tmp_path):
    more = "--train_tokens=8192", "--calibration_tokens=512", "--per_device_train_batch_size=16"
    with Job(parse_settings(flags("out", *more, architecture=architecture))) as job:
        training, held_out = job.prepare_data()
        model = job.load_model()
        job.calibrate(model, training)
        with job.calibrating(model, training) as (batches, _):
            assert (len(rows(batches)), len(rows(training))) == (32, 480)
            assert not rows(batches) & rows(training)
        job.train(model, training, held_out)
        job.finish()
    record = json.loads((tmp_path / "out/run.json").read_text())
    assert (record["kept"], record["settings"]["calibration_tokens"]) == ("trained", 512)
    saved, original = load_file(tmp_path / "out/model.safetensors"), tiny.build(architecture).state_dict()
    assert torch.equal(saved[EMBEDDING], original[EMBEDDING]) == (architecture == "llama")


class FirstRates(TrainerCallback):
    """Notes each parameter's peak rate and the rate of the first update, and ends the run after two."""

    def on_train_begin(self, args, state, control, model, optimizer, **context):
        groups = {each: group for group in optimizer.param_groups for each in group["params"]}
        self.peaks = {
            name: groups[each]["initial_lr"] for name, each in model.named_parameters() if each in groups
        }
        self.first = optimizer.param_groups[0]["lr"]
        self.momenta = {group["betas"][0] for group in optimizer.param_groups}

    def on_step_end(self, args, state, control, **context):
        control.should_training_stop = state.global_step == 2


@pytest.mark.parametrize(
    ("bits", "steps", "more", "code_rate", "table_rate", "warms_up"),
    [
        (3, 256, [], 0.006, 0.01, False),
        (3, 128, [], 0.006 * 0.5 * 0.75, 0.01 * 0.75, False),
        (2, 256, [], 0.006, 0.02, True),
        (2, 256, ["--warmup_steps=0"], 0.006, 0.02, False),
    ],
)
def test_the_rates_follow_the_bits_and_the_budget(bits, steps, more, code_rate, table_rate, warms_up, flags):
    more = *more, f"--bits={bits}", f"--max_steps={steps}", "--train_tokens=1024", "--calibration_tokens=64"
    with Job(parse_settings(flags("out", *more))) as job:
        training, held_out = job.prepare_data()
        model = job.load_model()
        gaps = torch.stack([each.base_scale.abs().median() for each in trainable_layers(model).values()])
        job.train(model, training, held_out, [seen := FirstRates()])
    weights = seen.peaks["model.layers.0.mlp.up_proj.weight"]
    assert weights == pytest.approx(code_rate * float(gaps.median()), rel=0.1)
    assert seen.first == (0 if warms_up else weights)
    typical = float(tiny.build("llama-untied").state_dict()[EMBEDDING].abs().median())
    assert seen.peaks[EMBEDDING] == pytest.approx(table_rate * typical, rel=0.05)
    assert HEAD not in seen.peaks


@pytest.mark.parametrize(
    ("more", "momentum"),
    [([], 0.9), (["--calibration_tokens=64"], 0), (["--calibration_tokens=64", "--adam_beta1=0.5"], 0.5)],
)
def test_only_fresh_tokens_go_without_momentum(more, momentum, flags):
    with Job(parse_settings(flags("out", "--train_tokens=256", *more))) as job:
        training, held_out = job.prepare_data()
        job.train(job.load_model(), training, held_out, [seen := FirstRates()])
    assert seen.momenta == {momentum}


@pytest.mark.parametrize(
    ("more", "set_aside", "trains"),
    [
        (["--train_tokens=524288"], 262_144 // 16, True),
        (["--train_tokens=524272"], 0, True),
        (["--train_tokens=524288", "--num_train_epochs=0"], 0, False),
        (["--train_tokens=64", "--calibration_tokens=17"], 2, True),
        (["--train_tokens=64", "--calibration_tokens=64"], 0, False),
        (["--calibration_tokens=32768"], 0, False),
        (["--train_tokens=64", "--calibration_tokens=64", "--num_train_epochs=1"], 0, True),
    ],
)
def test_the_split_follows_the_budget(more, set_aside, trains, flags):
    context = Job(parse_settings(flags("out", *more))).context
    assert (context.set_aside, context.setup.trains) == (set_aside, trains)


@pytest.mark.parametrize("began_split", [False, True])
def test_a_checkpoint_resumes_as_its_run_began(began_split, flags, tmp_path, monkeypatch):
    more = "--train_tokens=256", "--max_steps=10", "--save_steps=5", "--per_device_train_batch_size=2"
    monkeypatch.setattr(budget, "_ENOUGH_FOR_CALIBRATION", 128 if began_split else 256)
    main(["train", *flags("whole", *more)])
    monkeypatch.setattr(budget, "_ENOUGH_FOR_CALIBRATION", 128)
    main(["train", *flags("resumed", *more, f"--resume_from_checkpoint={tmp_path}/whole/checkpoint-5")])
    tiny.assert_same(*map(load_file, tmp_path.glob("*/checkpoint-10/model.safetensors")))


@pytest.mark.parametrize("has_data", [False, True])
def test_a_live_teacher_gives_the_cached_states_and_takes_no_disk(has_data, flags, tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text("\n\n".join(tiny.sentences(300)))
    more = [
        "--train_tokens=1024",
        "--calibration_tokens=256",
        *[f"--train_file={tmp_path}/text.txt"] * has_data,
    ]
    states, sizes = [], []
    for caches in "true", "false":
        monkeypatch.setenv("HF_QAT_CACHE", str(cache := tmp_path / f"cache-{caches}"))
        with Job(parse_settings(flags(caches, *more, f"--cache_teacher={caches}"))) as job:
            training, held_out = job.prepare_data()
            with job._selection.teaching():
                states.append(torch.cat([each[TEACHER_HIDDEN_STATES] for each in (*training, *held_out)]))
        sizes.append(sum(file.stat().st_size for file in cache.rglob("*.safetensors")))
    torch.testing.assert_close(*states, atol=3e-3, rtol=0)
    assert sizes[1] < 0.3 * sizes[0]


def test_the_teacher_runs_beside_the_student_where_the_disk_is_short(flags, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**9))
    for tokens, is_live in (1e6, False), (1e7, True):
        main(["plan", *flags("out", f"--train_tokens={tokens}")])
        assert ("beside the student" in capsys.readouterr().out) == is_live
    with pytest.raises(SystemExit):
        main(["plan", *flags("out", "--train_tokens=1e7", "--cache_teacher=true")])
    assert "HF_QAT_CACHE" in capsys.readouterr().err


def test_a_stream_that_breaks_is_read_again_and_a_short_one_is_used(flags, tmp_path, capsys, caplog):
    (tmp_path / "set").mkdir()
    whole = gzip.compress(jsonl([{"text": each} for each in tiny.sentences(100)]).encode())
    words = flags("out", f"--dataset_name={tmp_path / 'set'}", "--streaming", "--train_tokens=1e6")
    words += "--calibration_tokens=128", "--max_steps=4", "--eval_steps=2", "--load_best_model_at_end"
    (tmp_path / "set/train-0.jsonl.gz").write_bytes(whole)
    (tmp_path / "set/train-1.jsonl.gz").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(SystemExit):
        main(["train", *words])
    assert "run the same command again" in capsys.readouterr().err

    (tmp_path / "set/train-1.jsonl.gz").write_bytes(whole)
    main(["train", *words])
    assert "of the 1000000 tokens" in caplog.text and "checkpoint-N" not in caplog.text
    assert json.loads((tmp_path / "out/run.json").read_text())["results"][-1]["stage"] == "trained"
