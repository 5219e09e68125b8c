import multiprocessing
import os
import signal
import sys
import threading

import pytest
import torch

from hf_qat.cli import main
from hf_qat.data import sampler, teacher_cache
from hf_qat.data.sequences import TEACHER_HIDDEN_STATES
from hf_qat.errors import QATError
from hf_qat.kernels.device import computing_in
from hf_qat.layers.head import HeadSplit
from hf_qat.recipe.data import read_corpus
from hf_qat.recipe.settings import RecipeOptions
from hf_qat.serialization.cache import cache_entry
from tests import tiny
from tests.data.samples import chat, chat_tokenizer, write


@pytest.fixture
def made(monkeypatch):
    """The first sequence of each batch that is made. A batch has two."""
    firsts = []
    for maker in (sampler.Sampler, teacher_cache.HiddenStateReader):

        def recording(self, rows, label, make=maker.__call__):
            firsts.append(int(rows[0]))
            return make(self, rows, label)

        monkeypatch.setattr(maker, "__call__", recording)
        monkeypatch.setattr(maker, "sequences_at_once", lambda self: 2)
    return firsts


@pytest.fixture(params=["written", "read"])
def any_corpus(request, tmp_path):
    path = write(tmp_path / "a.txt", "\n\n".join(tiny.sentences(40)))
    return corpus(train_file=[path] if request.param == "read" else None)


def corpus(tokens=64, length=8, seed=0, tokenizer=None, **options):
    options = RecipeOptions(model_name_or_path="m", **options)
    return read_corpus(options, tokenizer or tiny.tokenizer(), length, tokens, seed)


def stacked(parts, name):
    return torch.stack([part[index][name] for part in parts for index in range(len(part))])


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("teacher-*/*")}


def test_each_sequence_gets_its_own_hidden_states(any_corpus, made):
    model = tiny.build("llama")
    parts = any_corpus.complete(model)
    expected, _ = HeadSplit(model).run(model, {"input_ids": stacked(parts, "input_ids")})
    torch.testing.assert_close(
        stacked(parts, TEACHER_HIDDEN_STATES).float(), expected[:, :-1], atol=5e-3, rtol=0
    )
    assert made == [0, 2, 4, 6, 8]


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs fork and SIGKILL")
def test_a_killed_run_loses_one_batch_and_leaves_no_scratch(any_corpus, made, cache, tmp_path, monkeypatch):
    model = tiny.build("llama")

    def die_while_writing_the_third():
        os.fsync = lambda _: len(made) == 3 and os.kill(os.getpid(), signal.SIGKILL)
        any_corpus.complete(model)

    process = multiprocessing.get_context("fork").Process(target=die_while_writing_the_third)
    process.start()
    process.join()
    assert list(cache.glob(".writing-*"))
    with monkeypatch.context() as patch:  # as if more memory were free this time
        for maker in (sampler.Sampler, teacher_cache.HiddenStateReader):
            patch.setattr(maker, "sequences_at_once", lambda self: 100)
        any_corpus.complete(model)
    assert made == [4, 6, 8]
    assert not list(cache.glob(".*"))
    monkeypatch.setenv("HF_QAT_CACHE", str(tmp_path / "unbroken"))
    any_corpus.complete(model)
    assert files(cache) == files(tmp_path / "unbroken")


def test_scratch_that_is_in_use_is_left_alone(cache):
    with cache_entry(cache / "slow") as slow:
        slow.write_text("a")
        with cache_entry(cache / "quick") as quick:
            quick.write_text("b")
    assert {path.name: path.read_text() for path in cache.iterdir()} == {"slow": "a", "quick": "b"}


def test_processes_share_the_batches_and_all_read_the_whole(any_corpus, made, monkeypatch):
    for maker in (sampler.Sampler, teacher_cache.HiddenStateReader):
        monkeypatch.setattr(maker, "sequences_at_once", lambda self: 100)
    models, barrier, results = [tiny.build("llama") for _ in range(3)], threading.Barrier(3, timeout=60), {}

    def run(rank):
        results[rank] = any_corpus.complete(models[rank], share=(rank, 3), wait=barrier.wait, identity="m")

    threads = [threading.Thread(target=run, args=(rank,)) for rank in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert sorted(made) == [0, 4, 7]
    alone = stacked(any_corpus.complete(models[0]), TEACHER_HIDDEN_STATES)
    for rank in range(3):
        torch.testing.assert_close(stacked(results[rank], TEACHER_HIDDEN_STATES), alone, atol=5e-3, rtol=0)


def test_hidden_states_are_reused_until_what_they_depend_on_changes(made):
    model = tiny.build("llama")

    def is_made(seed=0, **arguments):
        made.clear()
        corpus(tokens=8, seed=seed).complete(model, **arguments)
        return bool(made)

    assert is_made() and not is_made() and is_made(seed=1)
    assert is_made(identity="a") and is_made(identity="b")
    model.model.norm.weight.detach()[0] += 1
    assert is_made() and not is_made(identity="a")
    model.config.rms_norm_eps *= 2
    assert is_made()
    with computing_in(torch.bfloat16, model.device):
        assert is_made()


def test_the_fingerprint_follows_the_sequences(tmp_path):
    def rows(word):
        return [{"messages": chat(f"{word}{n}", f"a{n}"), "other": "Some words. " * n} for n in range(40)]

    path = write(tmp_path / "a.jsonl", rows("q"))

    def fingerprint(**changes):
        settings = {"train_file": [path], "tokenizer": chat_tokenizer(), "length": 32, "tokens": 128}
        return corpus(**{**settings, **changes}).fingerprint

    template = "Hello. " + chat_tokenizer().chat_template
    changes = [
        {},
        {"seed": 1},
        {"tokens": 160},
        {"length": 64},
        {"objective": "finetune", "ignore_columns": ["other"]},
    ]
    changes += [{"text_column": "other"}, {"tokenizer": chat_tokenizer(template)}]
    changes += [{"train_file": None}, {"train_file": None, "seed": 1}]
    seen = [fingerprint(**change) for change in changes]
    assert len(set(seen)) == len(changes) and fingerprint() == seen[0]
    before = (tmp_path / "a.jsonl").stat()
    write(tmp_path / "a.jsonl", rows("Q"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprint() not in seen


def test_a_damaged_cache_is_named(cache):
    model = tiny.build("llama")
    corpus().complete(model)
    [file] = cache.glob("*/*.safetensors")
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(QATError, match=f"{file.parent.name} cannot be read.*delete that folder"):
        corpus().complete(model)


def test_a_cache_that_cannot_be_written_is_named(any_corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_QAT_CACHE", write(tmp_path / "file", "") + "/cache")
    with pytest.raises(QATError, match=r"cannot be written.*HF_QAT_CACHE"):
        any_corpus.complete(tiny.build("llama"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_the_cache_is_its_owners_alone(source, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_QAT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "text.txt").write_text(" ".join(tiny.sentences(300)))
    words = ["--model_name_or_path", source(), "--train_file", tmp_path / "text.txt", "--train_tokens", 256]
    main(["train", "--output_dir", str(tmp_path / "out"), *map(str, words)])
    entries = list((tmp_path / "cache").rglob("*"))
    assert {each.name.partition("-")[0] for each in entries} >= {"data", "teacher", "sources"}
    assert not [each for each in entries if each.stat().st_mode & 0o077]
