import gc
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM

from hf_qat.errors import QATError
from hf_qat.evaluation.scoring import Reference, require_same_vocabulary
from tests import tiny
from tests.evaluation.rows import scored


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
def test_scores_match_plain_arithmetic(architecture, prepare):
    original, model, rows = (
        tiny.build(architecture),
        prepare(architecture, embedding_bits=4),
        tiny.tokens(6, 32),
    )
    reference = Reference(original, scored(rows))
    (scores,) = reference.score(model)
    assert scores.kl == pytest.approx(tiny.kl(original, model, rows), 1e-4)
    assert scores.perplexity == pytest.approx(model(input_ids=rows, labels=rows).loss.exp().item(), 1e-4)
    same = tiny.logits(original, rows).argmax(-1) == tiny.logits(model, rows).argmax(-1)
    assert scores.top1_agreement == pytest.approx(same.float().mean().item())
    assert reference.own_scores()[0].kl == 0


def test_a_mask_scores_only_the_predictions_of_its_tokens(prepare):
    original, model, rows = tiny.build("llama"), prepare().train(), tiny.tokens(4, 16)
    mask = tiny.tokens(4, 16, seed=2) > 128
    (scores,) = Reference(original, scored(rows, mask)).score(model)
    assert model.training
    loss = model(input_ids=rows, labels=rows.where(mask, -100)).loss
    expected, actual = (tiny.logits(m, rows)[:, :-1][mask[:, 1:]].log_softmax(-1) for m in (original, model))
    assert scores.perplexity == pytest.approx(loss.exp().item(), 1e-4)
    assert scores.kl == pytest.approx((expected.exp() * (expected - actual)).sum(-1).mean().item(), 1e-4)


def test_a_token_that_only_one_model_has_is_refused_only_where_vocabularies_must_match_exactly():
    model, other = (
        SimpleNamespace(name=name, skeleton=tiny.build("llama"), tokenizer=tiny.tokenizer()) for name in "ab"
    )
    require_same_vocabulary(model, other)
    other.tokenizer.add_tokens(["<one>"])
    require_same_vocabulary(model, other, exactly=False)
    with pytest.raises(QATError, match="b has another vocabulary than a"):
        require_same_vocabulary(model, other)
    model.tokenizer.add_tokens(["<another>"])
    with pytest.raises(QATError, match="b has another vocabulary than a"):
        require_same_vocabulary(model, other, exactly=False)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_reference_lets_go_of_the_float_models_file(source, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(shutil.copytree(source(), tmp_path / "float"))
    reference = Reference(model, scored(tiny.tokens()))
    del model
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert reference.own_scores()[0].kl == 0
