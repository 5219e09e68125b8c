import math
import subprocess
import sys

import evaluate
import pytest
import torch
from transformers import Trainer

from hf_qat import metrics
from hf_qat.errors import QATError
from tests import tiny


def test_loaded_by_path_they_match_torch_and_store_no_logits(tmp_path):
    ours, theirs = torch.randn(2, 3, 9, 500, generator=torch.Generator().manual_seed(0))
    theirs = theirs + 2 * ours
    theirs[..., 0] = -math.inf
    labels, mask = tiny.tokens(3, 9), tiny.tokens(3, 9, seed=3) > 80
    distributions = (torch.distributions.Categorical(logits=logits) for logits in (theirs, ours))
    losses = torch.nn.functional.cross_entropy(ours[:, :-1].mT, labels[:, 1:], reduction="none")
    expected = {
        "kl": (theirs, torch.distributions.kl_divergence(*distributions)[mask].mean()),
        "top1_agreement": (theirs, (ours.argmax(-1) == theirs.argmax(-1))[mask].float().mean()),
        "perplexity": (labels, losses[mask[:, 1:]].mean().exp()),
    }
    for name, (references, value) in expected.items():
        metric = evaluate.load(metrics.path(name), cache_dir=str(tmp_path / "cache"))
        metric.add_batch(predictions=ours[:2].numpy(), references=references[:2].numpy(), mask=mask[:2])
        metric.add(prediction=ours[2], reference=references[2], mask=mask[2])
        assert len(metric) == 2 and metric.buf_writer.tell() < 2000
        assert metric.compute() == {name: pytest.approx(float(value), 1e-5)}
    assert not list(tmp_path.rglob("*.arrow"))

    both = evaluate.combine([metrics.KL(), metrics.Top1Agreement()])
    assert both.compute(predictions=ours, references=ours) == {"kl": 0, "top1_agreement": 1}


def test_perplexity_serves_as_compute_metrics(tmp_path):
    metric = metrics.Perplexity()

    def compute_metrics(batch, compute_result):
        metric.add_batch(predictions=batch.predictions, references=batch.label_ids)
        return metric.compute() if compute_result else {}

    arguments = tiny.arguments(tmp_path, batch_eval_metrics=True)
    model, rows = tiny.build("gpt2"), tiny.tokens(16, 16, seed=1)
    scores = Trainer(model, arguments, compute_metrics=compute_metrics).evaluate(tiny.dataset(16, 16, seed=1))
    assert scores["eval_perplexity"] == pytest.approx(model(rows, labels=rows).loss.exp().item(), 1e-4)


@pytest.mark.parametrize(("count", "stride"), [(41, 6), (40, 8), (9, 4)])
def test_strided_perplexity_scores_each_token_once_in_its_first_window(count, stride):
    model, tokens, length, losses = tiny.build("gpt2"), tiny.tokens(1, count)[0], 16, []
    for index in range(1, count):
        start = min(max(0, math.ceil((index + 1 - length) / stride)) * stride, max(0, count - length))
        losses.append(-tiny.logits(model, tokens[None, start:index])[0, -1].log_softmax(-1)[tokens[index]])
    metric = metrics.Perplexity()
    metric.add_text(model, tokens, max_length=length, stride=stride)
    assert metric.compute()["perplexity"] == pytest.approx(torch.stack(losses).mean().exp().item(), 1e-5)


@pytest.mark.parametrize(
    ("metric", "inputs", "message"),
    [
        (metrics.Perplexity, {"predictions": [[1, 2]], "references": [[1, 2]]}, "needs logits"),
        (metrics.Perplexity, {"references": torch.ones(2, 3, 5)}, "needs labels"),
        (metrics.Perplexity, {"references": torch.full((2, 3), -100)}, "No token counts"),
        (metrics.KL, {"references": torch.ones(2, 3, dtype=torch.long)}, "compares two models"),
        (metrics.KL, {"references": torch.ones(2, 3, 6)}, "same vocabulary"),
        (metrics.KL, {"references": torch.ones(2, 3, 5), "mask": [1, 0]}, "mask is shaped"),
    ],
)
def test_wrong_inputs_are_named(metric, inputs, message):
    with pytest.raises(QATError, match=message):
        metric().compute(**{"predictions": torch.ones(2, 3, 5), **inputs})


def test_a_metric_needs_no_cache_that_it_can_write(tmp_path):
    (tmp_path / "file").touch()
    logits, metric = torch.randn(1, 3, 5), metrics.Top1Agreement(cache_dir=str(tmp_path / "file" / "cache"))
    assert metric.compute(predictions=logits, references=logits) == {"top1_agreement": 1}


@pytest.mark.slow
def test_importing_the_package_does_not_import_evaluate(pytestconfig):
    program = "import sys, hf_qat; sys.exit('evaluate' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=pytestconfig.rootpath)
