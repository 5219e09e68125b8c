"""A run that is killed, stopped, starved of disk or led astray loses nothing."""

import contextlib
import hashlib
import io
import json
import os
import random
import shutil
import signal
import time
from functools import partialmethod

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from hf_qat import QATConfig, load_packed
from hf_qat.calibration import calibrate
from hf_qat.cli import main
from hf_qat.errors import QATError
from hf_qat.kernels.device import fastest_dtype
from hf_qat.recipe import Job, parse_settings, supervisor
from tests import processes, tiny


def flags(source, folder, *more):
    words = ["--model_name_or_path", source(), "--output_dir", folder, "--train_tokens", 1024, *more]
    return [*map(str, words), "--max_length=32", "--per_device_train_batch_size=4", "--use_cpu"]


def train(words, cache=None):
    if cache is not None:
        os.environ["HF_QAT_CACHE"] = str(cache)
        supervisor._SECONDS_BETWEEN_CHECKPOINTS = supervisor._TRAINING_PER_SAVING = 0
    main(["train", *words])


def outcome(folder):
    record = json.loads((folder / "run.json").read_text())
    return (
        (folder / "model.safetensors").read_bytes(),
        record["results"],
        sorted(f.name for f in folder.iterdir()),
    )


@pytest.fixture(scope="module")
def unbroken(source, tmp_path_factory):
    """The outcome of a run, and the seconds that it takes."""
    folder = tmp_path_factory.mktemp("unbroken")
    processes.run(1, int)  # the server starts outside the timing
    start = time.monotonic()
    processes.run(1, train, flags(source, folder / "out"), folder / "cache")
    return outcome(folder / "out"), time.monotonic() - start


@pytest.fixture
def during_training(monkeypatch):
    """Calls a function with the step and the model, before each step."""

    def arrange(act):
        class Meddler(TrainerCallback):
            def on_step_begin(self, args, state, control, model, **context):
                act(state.global_step, model)

        monkeypatch.setattr(Job, "train", partialmethod(plain, callbacks=[Meddler()]))

    plain = Job.train
    return arrange


def test_runs_killed_at_random_moments_end_in_the_same_bytes(kill_seed, unbroken, source, tmp_path):
    expected, seconds = unbroken
    words, moment = flags(source, tmp_path / "out"), random.Random(kill_seed).random()
    for attempt in range(8):
        folder = tmp_path / "out"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        [process] = processes.start(1, train, words, tmp_path / "cache", folder=tmp_path)
        process.join(moment * seconds * 0.85**attempt)
        process.kill()
        process.join()
        if process.exitcode:  # otherwise it was quicker than the timed run
            break
    assert process.exitcode == -signal.SIGKILL
    if (folder / "config.json").exists():
        assert (folder / "model.safetensors").read_bytes() == expected[0]
    processes.run(1, train, words, tmp_path / "cache")
    assert outcome(folder) == expected


def test_calibration_goes_on_from_the_last_block(source, tmp_path, monkeypatch):
    train(flags(source, tmp_path / "whole"))
    calls, calibrate_block = [], calibrate._calibrate_block

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGTERM)
        calibrate_block(*arguments)

    monkeypatch.setattr(calibrate, "_calibrate_block", interrupted)
    with pytest.raises(SystemExit):
        train(flags(source, tmp_path / "broken"))
    for _ in range(2):  # a finished run is not done again
        train(flags(source, tmp_path / "broken"))
        assert len(calls) == 3 and outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_writes_a_checkpoint_first(number, source, tmp_path, during_training, capsys):
    steps = []
    during_training(lambda step, model: steps.append(step) or (step == 2 and signal.raise_signal(number)))
    with pytest.raises(SystemExit) as ending:
        train(flags(source, tmp_path))
    assert ending.value.code == 128 + number and "same command" in capsys.readouterr().err
    assert (tmp_path / "checkpoint-3").is_dir() and not (tmp_path / "config.json").exists()
    train(flags(source, tmp_path))
    assert steps == list(range(8)) and not list(tmp_path.glob("checkpoint-*"))


@pytest.mark.parametrize("factor", [torch.nan, 30])
def test_a_runaway_loss_goes_back_to_the_last_good_checkpoint(
    factor, source, tmp_path, during_training, caplog
):
    during_training(lambda step, model: step == 6 and model.model.norm.weight.detach().mul_(factor))
    with Job(parse_settings(flags(source, tmp_path, "--save_steps", 2, "--max_steps", 20))) as job:
        rows = job.prepare_data()
        job.train(job.load_model(), *rows)
        job.finish()
    assert "ran away at step 7" in caplog.text and "goes back to checkpoint-4" in caplog.text
    tiny.assert_same(tiny.logits(load_packed(tmp_path)), tiny.logits(load_packed(tmp_path / "checkpoint-4")))


@pytest.mark.parametrize("is_passing", [True, False])
def test_a_rise_in_the_first_steps_ends_the_run_only_if_it_lasts(
    is_passing, source, tmp_path, during_training, caplog
):
    steps, factors = [], {1: 30, 8: 1 / 30 if is_passing else 1}
    during_training(
        lambda step, model: steps.append(step) or model.model.norm.weight.detach().mul_(factors.get(step, 1))
    )
    with Job(parse_settings(flags(source, tmp_path, "--max_steps", 100))) as job:
        rows = job.prepare_data()
        job.train(job.load_model(), *rows)
    assert len(steps) == (100 if is_passing else 10)
    assert ("ran away at step 2" in caplog.text) != is_passing


def test_other_flags_keep_what_they_can_and_destroy_nothing(
    source, tmp_path, during_training, monkeypatch, capsys
):
    during_training(lambda step, model: step == 2 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(flags(source, tmp_path))
    with pytest.raises(SystemExit):
        train(flags(source, tmp_path, "--bits", 3))
    assert "holds an unfinished run" in capsys.readouterr().err

    during_training(lambda step, model: None)
    monkeypatch.setattr(calibrate, "_calibrate_block", None)
    train(flags(source, tmp_path, "--learning_rate", 1e-6, "--save_steps", 2, "--save_total_limit", 1))
    assert [each.name for each in tmp_path.glob("checkpoint-*")] == ["checkpoint-8"]


def test_a_checkpoint_of_the_last_step_is_not_trained_further(source, tmp_path, during_training):
    steps = []
    during_training(
        lambda step, model: steps.append(step) or (step == 2 and signal.raise_signal(signal.SIGTERM))
    )
    words = flags(source, tmp_path, "--max_steps", 3)
    with pytest.raises(SystemExit):
        train(words)
    train(words)
    assert steps == [0, 1, 2] and outcome(tmp_path)[1][-1]["stage"] == "trained"


def test_two_runs_cannot_share_a_folder(source, tmp_path, capsys):
    with Job(parse_settings(flags(source, tmp_path))), pytest.raises(SystemExit):
        train(flags(source, tmp_path))
    assert "Another run" in capsys.readouterr().err


@pytest.mark.parametrize("changed", ["model", "data"])
@pytest.mark.slow("model")
def test_a_result_of_other_inputs_is_replaced_only_on_request(changed, source, tmp_path, capsys):
    shutil.copytree(source(), tmp_path / "model")
    (tmp_path / "text.txt").write_text(" ".join(tiny.sentences(300)))
    words = flags(lambda: tmp_path / "model", tmp_path / "out", "--max_steps", 1)
    words += ["--train_file", str(tmp_path / "text.txt")]
    train(words)
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    if changed == "model":
        tiny.build("llama", seed=1).save_pretrained(tmp_path / "model")
    else:
        (tmp_path / "text.txt").write_text(" ".join(tiny.sentences(300, seed=1)))
    with pytest.raises(SystemExit):
        train(words)
    assert "--overwrite_output_dir" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before

    train([*words, "--overwrite_output_dir"])
    assert (tmp_path / "out/model.safetensors").read_bytes() != before[tmp_path / "out/model.safetensors"]
    assert tiny.kl(tiny.build("llama", seed=int(changed == "model")), load_packed(tmp_path / "out")) < 0.2


@pytest.mark.slow
def test_a_run_that_is_given_an_eval_file_later_goes_on(source, tmp_path, during_training, monkeypatch):
    (tmp_path / "eval.txt").write_text(" ".join(tiny.sentences(50)))
    scoring = ("--eval_file", tmp_path / "eval.txt")
    train(flags(source, tmp_path / "unbroken", *scoring))
    during_training(lambda step, model: step == 2 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(flags(source, tmp_path / "out"))

    steps = []
    during_training(lambda step, model: steps.append(step))
    monkeypatch.setattr(calibrate, "_calibrate_block", None)
    train(flags(source, tmp_path / "out", *scoring))
    assert steps[0] == 3 and outcome(tmp_path / "out") == outcome(tmp_path / "unbroken")


def test_an_unfinished_run_of_the_first_release_goes_on(source, tmp_path, during_training, unbroken, capsys):
    during_training(lambda step, model: step == 2 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(flags(source, tmp_path))
    progress = json.loads((file := tmp_path / ".unfinished/run.json").read_text())
    # What that release hashed. The other two digests depend on the paths of this test.
    dtype = fastest_dtype(torch.device("cpu"))
    setup = "Setup(train_mode='full', optim='adamw_torch_fused', checkpointing=False, batch_rows=4)"
    described = f"(('0.1.0', 'one process on cpu', {dtype}, 'full'), {setup})"
    progress["identity"]["training"] = hashlib.sha256(described.encode()).hexdigest()
    del progress["scored"], progress["shown"]
    for stage in progress["stages"].values():
        stage["scores"] = {key: stage["scores"][0][key] for key in ("kl", "perplexity", "top1_agreement")}
    file.write_text(json.dumps(progress))

    during_training(lambda step, model: None)
    with pytest.raises(SystemExit, match="2"):
        train(flags(source, tmp_path, "--bits", 3))
    assert "--resume_from_checkpoint" in capsys.readouterr().err
    steps = []
    during_training(lambda step, model: steps.append(step))
    train(flags(source, tmp_path))
    assert steps[0] == 3 and outcome(tmp_path) == unbroken[0]


def fill_the_disk(words):
    """A limit on the size of files fails a write as a full disk does."""
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    model = AutoModelForCausalLM.from_pretrained(words[1], quantization_config=QATConfig(bits=3))
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
    for folder in (words[3], f"{words[3]}/checkpoint-2"):
        with pytest.raises(QATError, match="make room"):
            model.save_pretrained(folder)
    # Now there is room for the model, but not for the optimizer's state, which is twice as large.
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
    with pytest.raises(SystemExit) as ending, contextlib.redirect_stderr(io.StringIO()) as messages:
        train([*words, "--save_steps=1", "--overwrite_output_dir"])
    assert "A checkpoint cannot be written" in messages.getvalue()
    return ending.value.code


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs a limit on the size of files")
def test_a_full_disk_keeps_the_earlier_model_and_checkpoint(source, tmp_path):
    words = flags(source, tmp_path, "--max_steps", 2, "--save_steps", 2)
    train(words)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert processes.run(1, fill_the_disk, words) == [2]
    assert {path: path.read_bytes() for path in before} == before
