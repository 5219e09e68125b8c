import html
import json
import math
import re
import shutil
import subprocess

import numpy as np
import pytest

from hf_qat.evaluation.findings import Answer, Answered, Findings, TaskScore
from hf_qat.evaluation.scores import Scores
from hf_qat.reporting import charts
from hf_qat.reporting.report import write_report
from hf_qat.reporting.table import SHIPPED, TWIN, Result, Table
from hf_qat.serialization.redaction import without_private
from tests.reporting import runs

_BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")
_WIDTHS = (1280, 375)
# The report has no script, so a page around it does the measuring.
_MEASURE = """<script>onload = () => {
  const hidden = part => part.scrollWidth - part.clientWidth;
  const pages = [...document.querySelectorAll("iframe")].map(({name, contentDocument: page}) => [name, {
    title: page.title,
    text: page.body.innerText,
    overflow: Math.max(...Array.from(page.querySelectorAll("html, .figures"), hidden)),
    parts: [...page.querySelectorAll("body > [id]")].map(part => part.id),
    active: page.querySelectorAll("script, img, link, iframe, [src], [href]").length,
    requests: page.defaultView.performance.getEntriesByType("resource").length,
    curves: [...page.querySelectorAll("polyline")].map(line => line.getBoundingClientRect().width),
    cells: [...page.querySelectorAll(".map rect")].map(cell => cell.getBoundingClientRect().width),
  }]);
  document.body.textContent = JSON.stringify(Object.fromEntries(pages));
}</script>"""


def fine_tune():
    """Of a model of ours, on two files, with all that a report can show."""

    def result(stage, loss, size=100_000_000):
        tokens, losses = np.full(4, 10), loss * np.array([9.0, 10, 11, 10])
        return Result(stage, size, Scores.from_sums(tokens, tokens, losses, losses / 3, 7 + losses % 2))

    def table(name, before, after):
        results = [result(SHIPPED, before), result("trained", after), result(TWIN, 0.9 * after, 400_000_000)]
        return Table(name, "the replies of 4 chats", name, results)

    text = f"{runs.MARKUP} <!-- /private --> my-secret /usr/bin/env {runs.TOKEN}"
    answers = (text, text, Answer("y" * 300, is_cut=True), Answer(text))
    figures = {"perplexity": 12.5, "reference_perplexity": 80.0, "kl": 1.5}
    findings = Findings(
        prompts=[Answered("my-secret.txt, line 1", *answers)],
        worst=[Answered("my-secret.jsonl, line 7", *answers, "support.jsonl", figures)],
        tasks=[
            TaskScore(
                "mmlu_high_school_macroeconomics", "acc_norm", 14042, 0.5, 0.01, 0.48, 0.01, 0.07, 0.05, 0.12
            ),
            TaskScore("wikitext", "word_perplexity", 62, 23.456, None, 25.678, None),
        ],
    )
    tables = [table("support.jsonl", 4.3, 0.2), table("general.jsonl", 2.0, 2.1)]
    return runs.plain(objective="finetune", tables=tables, findings=findings, gates=[])


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What a browser makes of each report at each width."""
    browser = next(filter(None, map(shutil.which, _BROWSERS)), None)
    if browser is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    folder, frames = tmp_path_factory.mktemp("reports"), []
    for name, run in ("plain", runs.plain()), ("awkward", runs.awkward()), ("tuned", fine_tune()):
        (folder / name).mkdir()
        write_report(folder / name, run)
        frames += [
            f'<iframe name="{name}{w}" width="{w}" src="{name}/report.html"></iframe>' for w in _WIDTHS
        ]
    (folder / "frames.html").write_text("<body>" + "".join(frames) + _MEASURE)
    flags = [
        "--headless",
        "--no-sandbox",  # containers have none
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--allow-file-access-from-files",
        f"--user-data-dir={folder / 'profile'}",
    ]
    command = [browser, *flags, "--dump-dom", (folder / "frames.html").as_uri()]
    page = subprocess.run(command, check=True, capture_output=True, encoding="utf-8", timeout=180).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", page, re.DOTALL)[1]))


@pytest.mark.parametrize("width", _WIDTHS)
def test_the_page_fits_and_draws_everything_with_the_verdict_first(seen, width):
    page = seen[f"plain{width}"]
    assert page["parts"] == ["verdict", "quality", "training", "layers", "samples", "settings"]
    assert page["text"].splitlines()[1] == "4.0 times smaller, with 5.0% higher perplexity"
    assert "It missed a gate." in page["text"] and "there was a kite" in page["text"]
    assert (page["overflow"], page["active"], page["requests"]) == (0, 0, 0)
    assert len(page["curves"]) == 2 and min(page["curves"]) > 180
    assert len(page["cells"]) == 91 and min(page["cells"]) > 4


@pytest.mark.parametrize("width", _WIDTHS)
def test_markup_stays_text_in_the_browser(seen, width):
    page = seen[f"awkward{width}"]
    assert page["title"] == f"{runs.MARKUP}: hf_qat report"
    assert page["text"].count(runs.MARKUP) >= 6 and "</div><script>" in page["text"]
    assert (page["overflow"], page["active"], page["requests"]) == (0, 0, 0)


@pytest.mark.parametrize("width", _WIDTHS)
def test_a_fine_tune_shows_each_file_and_its_findings(seen, width):
    page = seen[f"tuned{width}"]
    text = " ".join(page["text"].split())
    assert page["parts"][:5] == ["verdict", "quality", "tasks", "prompts", "worst"]
    assert "The same size, with perplexity lower on 1 of 2 files, higher on 1" in text
    assert (
        "general.jsonl: the replies of 4 chats" in text and "float fine-tune 400.0 MB 1.197 ± 0.009" in text
    )
    assert "48.0% ± 1.0% 12.0% (7.0% lost, 5.0% gained)" in text
    assert "Model as shipped" in text and "float model" not in text.lower()
    assert text.count(f"{runs.MARKUP} <!-- /private --> my-secret /usr/bin/env [hidden]") == 6
    assert (page["overflow"], page["active"], page["requests"]) == (0, 0, 0)


def test_what_is_uploaded_of_a_report_and_a_record_has_no_text_of_the_user_s(tmp_path):
    write_report(tmp_path, run := fine_tune())
    page = without_private("report.html", tmp_path / "report.html").decode()
    assert "my-secret" not in page and "wikitext" in page and page.endswith("</html>")
    record = without_private("run.json", json.dumps({"command": {}, **run.to_dict()}).encode())
    assert b"my-secret" not in record and json.loads(record)["kept"] == "trained"


def test_no_token_or_path_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "ambient-secret")
    run = runs.awkward()
    run.settings["project"] = "ambient-secret"
    write_report(tmp_path, run)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not [secret for secret in (*runs.PRIVATE, "ambient-secret") if secret in page]
    assert "then see notes.txt" in page and "b.txt" in page


def test_a_run_that_diverged_or_never_trained_still_gets_a_page(tmp_path):
    results = [runs.plain().tables[0].results[0], Result("trained", 1, Scores(math.nan, math.inf, 0))]
    history = [{"step": 1, "loss": math.nan}, {"step": 1, "train_runtime": 3}]
    write_report(tmp_path, runs.plain(results=results, log_history=history, layer_errors={}, samples=[]))
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "perplexity is not finite" in page and "<polyline" not in page and "nan%" not in page


def test_a_curve_passes_through_its_ticks():
    (curve,) = charts.curves([{"step": 0, "qat/code_use": 0.8}, {"step": 50, "qat/code_use": 0.4}])
    x, y = ({label: place for place, label in ticks} for ticks in (curve.x_ticks, curve.y_ticks))
    assert curve.points == [(x["0"], y["80%"]), (x["step 50"], y["40%"])] and y["80%"] < y["40%"]
