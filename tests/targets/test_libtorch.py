"""The LibTorch export: its traced step, and its package under the C++ example."""

import errno
import os
import zipfile
from pathlib import Path

import pytest
import torch

from benchmarks.runtimes.runners import build_example, run_example
from hf_qat.errors import QATError
from hf_qat.serialization.reader import SavedModel
from hf_qat.targets.libtorch import target
from hf_qat.targets.libtorch.step import Step
from hf_qat.targets.table import export, open_export
from tests import tiny
from tests.targets import models

FAMILIES = {
    "llama": {"rope_parameters": models.GGUF_FAMILIES[4][1]["rope_parameters"]},
    "mistral": {"sliding_window": 8},
    "qwen2": {},
    "qwen3": {},
    "phi3": {},
    "gemma": {},
    "gemma2": {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 1.0},
    "gemma3_text": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {},
}
SCHEMES = {
    "8 bits": {"bits": 8},
    "mixed": {"embedding_bits": 8, "group_size": 32, "overrides": {"mlp": {"bits": 8}}},
    "float layers": {"modules_to_not_convert": ["embed_tokens", "lm_head", "o_proj"]},
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_example(Path(target.__file__).with_name("example"), tmp_path_factory.mktemp("build"))


def assert_steps_as(model, step, row):
    model.set_attn_implementation("eager")  # which alone has Gemma 2's cap on the scores
    expected, past = tiny.logits(model, ids := tiny.tokens(1, 20))[0], torch.zeros(0, *row)
    for part in models.in_parts(ids[0]):
        found, rows = step(torch.tensor(part), past)
        past = torch.cat([past, rows])
        torch.testing.assert_close(found, expected[len(past) - 1], rtol=0, atol=1e-3)


@pytest.mark.parametrize("architecture", FAMILIES)
def test_logits_are_ours_in_fp32(save, architecture):
    model, saved = save(architecture, FAMILIES[architecture], target="libtorch")
    step = Step(SavedModel(saved), torch.float32)
    assert_steps_as(model, step, step.cache_row)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_logits_are_ours_in_each_scheme(save, scheme):
    model, saved = save("llama-untied", target="libtorch", **SCHEMES[scheme])
    step = Step(SavedModel(saved), torch.float32)
    assert_steps_as(model, step, step.cache_row)


def test_every_family_is_run():
    assert {
        type(models.build(name, **FAMILIES[name])).__name__ for name in FAMILIES
    } == target.DECODERS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("case", [*FAMILIES, *SCHEMES])
def test_the_example_writes_our_greedy_tokens(save, program, tmp_path, case):
    architecture = case if case in FAMILIES else "llama-untied"
    changes = FAMILIES.get(case, {}) | {"initializer_range": 0.1, "tie_word_embeddings": case == "gemma"}
    model, saved = save(architecture, changes, target="libtorch", **SCHEMES.get(case, {}))
    export(saved, "libtorch", folder := tmp_path / "libtorch")
    model.set_attn_implementation("eager")
    for prompt in tiny.tokens(1, 12)[0].tolist(), [5]:
        reply, _ = run_example(program, folder, prompt, 12)
        logits = tiny.logits(model, torch.tensor([prompt + reply]))[0, len(prompt) - 1 :]
        chosen = logits[range(len(reply)), reply]
        # Products round to bf16, which may decide a near tie.
        assert (chosen > logits[:-1].amax(1) - 0.02).all() and (len(reply) == 12 or logits[-1].argmax() == 0)
    if case == "llama":
        assert_package_is_safe(program, folder)
        before = (folder / "model.pt2").read_bytes()
        with pytest.MonkeyPatch.context() as patch, pytest.raises(QATError, match="No space left"):
            patch.setattr(target, "compile_package", fill_the_disk)
            export(saved, "libtorch", folder)
        assert (folder / "model.pt2").read_bytes() == before


def assert_package_is_safe(program, folder):
    with pytest.raises(RuntimeError, match="Token ids run from 0 to 256"):
        run_example(program, folder, [257], 1)
    assert len(run_example(program, folder, [5] * 62, 9)[0]) <= 2  # the context has 64
    with pytest.raises(QATError, match="compiled code"):
        open_export(str(folder))
    with zipfile.ZipFile(folder / "model.pt2") as package:
        content = b"".join(map(package.read, package.namelist()))
    assert not [
        path for path in (folder.parent, Path(torch.__file__).parents[1]) if os.fsencode(path) in content
    ]
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="was built for AVX"):
            patch.setenv("ATEN_CPU_CAPABILITY", "default")
            run_example(program, folder, [5], 1)


def fill_the_disk(program, path, options):
    Path(path).write_bytes(b"half")
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_failed_export_leaves_nothing(save, tmp_path, monkeypatch):
    monkeypatch.setattr(target, "compile_package", fill_the_disk)
    _, saved = save(changes={"num_hidden_layers": 1})
    with pytest.raises(QATError, match="No space left"):
        export(saved, "libtorch", tmp_path / "libtorch")
    with pytest.raises(QATError, match="give a new or empty folder"):
        export(saved, "libtorch", saved)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["original", "saved"]


@pytest.mark.parametrize(
    ("architecture", "changes", "settings", "message"),
    [
        ("llama", {}, {"bits": 3}, "train with bits=4"),
        ("llama", {}, {"symmetric": False}, "train with symmetric=True"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "rope_type='dynamic'"),
        ("mixtral", {}, {}, "not a MixtralForCausalLM"),
    ],
)
def test_what_it_cannot_hold_is_refused_on_loading(save, architecture, changes, settings, message):
    with pytest.raises(QATError, match=message):
        save(architecture, changes, target="libtorch", **settings)


def test_a_missing_compiler_is_named_on_loading(save, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(QATError, match="no-such-compiler is missing or too old: run `apt install g"):
        save(target="libtorch")
