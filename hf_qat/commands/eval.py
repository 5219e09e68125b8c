"""`hf-qat eval`: scores a saved model or an export, alone or against a reference."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from hf_qat.commands import Parser, flags_of
from hf_qat.commands.scoring import Opened, Scoring, ScoringFlags, load, manifest_of, open_models
from hf_qat.errors import QATError, printable
from hf_qat.evaluation.evidence import Evidence, Examiner
from hf_qat.evaluation.findings import Findings
from hf_qat.evaluation.scoring import require_same_vocabulary
from hf_qat.integrations.transformers.language_model import LanguageModel
from hf_qat.log import logger, say
from hf_qat.reporting.table import Table, answers_text, results_table, tasks_text
from hf_qat.reporting.verdict import against, columns_legend
from hf_qat.serialization.lineage import CONTINUED_FROM, is_fine_tuned
from hf_qat.serialization.manifest import Manifest


def main(argv: Sequence[str]) -> None:
    parser = Parser(ScoringFlags, Evidence, prog="hf-qat eval")
    parser.add_argument("--stride", type=int, help="Score the whole text, in windows this far apart.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    arguments = parser.parse_with_model(argv)
    if not (arguments.text or arguments.prompts or arguments.tasks):
        raise QATError("There is nothing to score on: give --text, --prompts or --tasks.")
    flags, evidence = flags_of(ScoringFlags, arguments), flags_of(Evidence, arguments)
    model, reference = open_models(flags, arguments.model)
    reference = reference or _ancestor(model)
    if reference is None and (evidence.prompts or evidence.tasks):
        raise QATError("--prompts and --tasks compare two models: name the other with --reference.")
    require_same_vocabulary(model, other := reference or model, exactly=False)
    # The examiner checks --prompts and --tasks, so it is made before any scoring.
    examiner = Examiner(evidence, flags, model.tokenizer, [model.skeleton, other.skeleton])
    figures, findings = {}, Findings()
    if flags.text:
        scoring = Scoring(flags, model, reference, stride=arguments.stride)
        tables = scoring.tables(scoring.run_reference())
        files = list(map(_figures, tables))
        figures = {**files[0], "files": files}
        if not arguments.json:
            say(*describe_tables(scoring, tables))
    for part in examiner.lacking(findings):
        findings = examiner.add(part, findings, lambda: load(model), lambda: load(other))
    if arguments.json:
        print(json.dumps({"reference": reference and reference.name} | figures | _evidence_json(findings)))
        return
    if findings.prompts:
        say(answers_text(findings.prompts))
    if findings.tasks:
        say(tasks_text(findings.tasks))


def describe_tables(scoring: Scoring, tables: Sequence[Table]) -> Iterator[str]:
    reference = scoring.reference
    name = f"the reference, {printable(reference.name)}" if reference else ""
    for table in tables:
        yield f"Scored on {printable(table.scored_on)} ({table.measure}):\n\n{results_table(table.results)}\n"
        if reference is not None:
            yield against(table.results[1], table.reference, table.measure, name) + "\n"
    if reference is None:
        yield "± is one standard error. --reference adds KL and agreement with another model."
    else:
        yield columns_legend(name, _has_learned(manifest_of(scoring.model), manifest_of(reference)), tables)


def _has_learned(model: Manifest | None, reference: Manifest | None) -> bool:
    """Whether the model was fine-tuned since the reference, and not only taken to fewer bits."""
    if model is None or not is_fine_tuned(model):
        return False
    if reference is None or not is_fine_tuned(reference):
        return True
    return model.settings.get("recipe", {}).get("objective") == "finetune"


def _ancestor(model: Opened) -> Opened | None:
    """The float model that one of ours came from, if it can still be opened."""
    if not isinstance(model, LanguageModel) or model.source.manifest is None:
        return None
    try:
        ancestor = LanguageModel.open(model.source.float_source())
        require_same_vocabulary(model, ancestor, exactly=False)
    except QATError:
        logger.info("The float model that %s came from cannot be opened, so it is scored alone.", model.name)
        return None
    logger.info("The reference is %s, the float model that %s came from.", ancestor.name, model.name)
    for earlier in model.source.manifest.settings.get(CONTINUED_FROM, [])[-1:]:
        logger.info("To see what has changed since %s, give that model as --reference.", earlier)
    return ancestor


def _figures(table: Table) -> dict[str, Any]:
    """One file's scores for --json. Those that need a reference are null without one."""
    scores, before = table.results[-1].scores, table.reference.scores
    change = scores.change_from(before)
    compared = {
        **{"kl": scores.kl, "kl_error": scores.kl_error},
        **{"top1_agreement": scores.top1_agreement, "top1_agreement_error": scores.top1_agreement_error},
        **{"reference_perplexity": before.perplexity, "reference_perplexity_error": before.perplexity_error},
        **{"change": change.share, "change_error": change.error},
    }
    figures = {
        **{"perplexity": scores.perplexity, "perplexity_error": scores.perplexity_error},
        **(compared if len(table.results) > 1 else dict.fromkeys(compared)),
        **{"weight_bytes": table.results[-1].weight_bytes, "tokens": sum(scores.tokens)},
    }
    return {**_finite(figures), "file": table.scored_on, "measure": table.measure, "digest": table.digest}


def _evidence_json(findings: Findings) -> dict[str, Any]:
    """The keys `prompts` and `tasks`, where they were asked for."""
    keys = ("place", "prompt", "expected", "reference", "model")
    prompts = [{key: each[key] for key in keys} for each in map(asdict, findings.prompts)]
    tasks = [_finite(asdict(each)) for each in findings.tasks]
    return {key: found for key, found in (("prompts", prompts), ("tasks", tasks)) if found}


def _finite(figures: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they become null."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in figures.items()}
