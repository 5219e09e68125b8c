"""The end of a run: the best candidate moves into the output folder with its exports, card and report."""

import gc
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.mixed_precision import parse_size
from hf_qat.errors import GateMissed, QATError, printable
from hf_qat.evaluation.evidence import Examiner
from hf_qat.evaluation.findings import Findings
from hf_qat.evaluation.generation import generate_samples
from hf_qat.evaluation.prompts import worst_chats
from hf_qat.grids.scheme import MIXED
from hf_qat.log import logger, say
from hf_qat.recipe.preflight import RunContext
from hf_qat.recipe.selection import Selection
from hf_qat.recipe.settings import Settings
from hf_qat.reporting.card import outcome_of, run_card
from hf_qat.reporting.report import write_report
from hf_qat.reporting.run import Gate, Run, Sample
from hf_qat.reporting.table import results_table, tasks_text
from hf_qat.reporting.verdict import legend, verdict
from hf_qat.serialization.ancestor import Ancestor
from hf_qat.serialization.atomic import atomic_folder, remove_drafts
from hf_qat.serialization.folder import CARD_NAME, read_manifest
from hf_qat.serialization.record import REPORT_NAME
from hf_qat.serialization.redaction import Redactor
from hf_qat.targets.gguf.target import GGUF
from hf_qat.targets.table import EXPORT_NAMES, describe_exports, export
from hf_qat.training.arguments import compute_dtype

_REFERENCE_BLOCKS = ".reference"


def summarize(context: RunContext, selection: Selection, script: str) -> Run:
    """The results of a run that has just trained, without the samples and exports that `deliver` adds."""
    if (best := selection.best) is None:
        raise QATError(f"{context.model.name} holds NaN or infinity: use a sound model.")
    objective, progress = context.settings.options.objective, context.output.progress
    tables, worst = selection.tables(), []
    for file, table in zip(selection.reported_files, tables, strict=True):
        worst += worst_chats(
            file, table[best].scores, table.reference.scores, objective, context.model.tokenizer
        )
    return Run(
        source=(context.model.source.ancestor or Ancestor("")).name,
        objective=objective,
        tables=tables,
        kept=best,
        window_length=context.corpus.sequences.length,
        log_history=progress.get("log_history", []),
        layer_errors=selection.candidates[best]["layer_errors"],
        settings=repeatable_settings(context),
        script=launch_command(script, context.layout.processes),
        hardware=_hardware(context.arguments.device),
        is_baseline=context.is_float,
        findings=Findings(unanswered=worst),
        ran_away_at=progress.get("ran_away_at"),
    )


def deliver(context: RunContext, run: Run, record: dict[str, Any] | None) -> None:
    """Completes the output folder, prints the results and checks the gates. All ranks must call it.

    `record` is that of a run which had finished before. Only its gates, answers and tasks are then updated.
    """
    examiner, output, reference = context.examiner, context.output, None
    # A teacher that no process can hold is offloaded to files, which all ranks must help to write.
    is_shared = context.layout.is_split and context.streaming.teacher
    if is_shared and ranks.first_does(lambda: examiner and examiner.lacking(run.findings)):
        reference = context.load_teacher(output.path / _REFERENCE_BLOCKS)
    ranks.wait()
    if examiner is None:  # the other ranks leave now: an export or an upload may outlast their timeout
        return
    record = record or _move_in(context, run)
    run = Run.from_dict(record)
    findings, failure = _examine(context, examiner, run.findings, reference)
    updated = replace(run, gates=_gates(context.settings, run, output.path), findings=findings)
    is_described = all((output.path / name).exists() for name in (CARD_NAME, REPORT_NAME))
    if (updated.gates, findings) != (run.gates, run.findings) or not is_described:
        _describe(output.path, updated, context.model.source.ancestor)
        output.amend({**record, **updated.to_dict()})
    _announce(output.path, updated)
    if failure is not None:
        raise failure
    _require_success(updated, would_push=context.repository is not None)


def _move_in(context: RunContext, run: Run) -> dict[str, Any]:
    """Adds samples, exports, card and report to the best candidate, and moves it into the output folder."""
    source, folder = context.model.source, context.candidate_folder(run.kept)
    ours = dict(generate_samples(context.load_candidate(run.kept), context.model.tokenizer))
    gc.collect()  # Windows does not move a file that is mapped
    teachers = context.output.progress["samples"]
    samples = [Sample(prompt, text, ours[prompt]) for prompt, text in teachers if prompt in ours]
    targets = [target for target in context.settings.quantization.target if target in EXPORT_NAMES]
    remove_drafts(folder)
    for target in targets:
        export(source.beside(folder), target, folder / EXPORT_NAMES[target])
    exports = [EXPORT_NAMES[target] for target in targets]
    run = replace(run, samples=samples, exports=exports, gates=_gates(context.settings, run, folder))
    _describe(folder, run, source.ancestor)
    return context.output.finish(folder, run.to_dict())


def _examine(
    context: RunContext, examiner: Examiner, findings: Findings, teacher: PreTrainedModel | None
) -> tuple[Findings, QATError | None]:
    """Adds the answers and tasks that `findings` lack. What fails is tried again by the next run."""
    folder, failure = context.output.path, None
    models = (
        lambda: context.load_for_scoring(context.model.source.beside(folder), folder / _REFERENCE_BLOCKS),
        lambda: context.load_teacher(folder / _REFERENCE_BLOCKS) if teacher is None else teacher,
    )
    try:
        for part in examiner.lacking(findings):
            try:
                findings = examiner.add(part, findings, *models)
            except QATError as error:
                if part == "worst":  # nobody asked for them
                    logger.warning("%s The report goes without them.", error)
                else:
                    failure = QATError(
                        f"{error} The model is saved in {folder}: run the same command to try again, or "
                        f"drop --{part}."
                    )
    finally:
        shutil.rmtree(folder / _REFERENCE_BLOCKS, ignore_errors=True)
    return findings, failure


def _describe(folder: Path, run: Run, ancestor: Ancestor | None) -> None:
    """Writes the card and the report. One that the user has edited stays."""
    with atomic_folder(folder, "--output_dir") as draft:
        describe_exports(folder, ancestor, outcome_of(run, read_manifest(folder)))
        (draft / CARD_NAME).write_bytes(run_card(folder, run, ancestor).encode())
        write_report(draft, run)


def _announce(folder: Path, run: Run) -> None:
    for table in run.tables:
        say(f"\nScored on {printable(table.scored_on)} ({table.measure}), from the saved files:\n")
        say(results_table(table.results), "", verdict(run, table))
    say("", legend(run), f"Kept the {run.kept} model, the best on held-out data, in {folder}")
    say(*map(str, run.gates), f"The report is {folder / REPORT_NAME}")
    if run.findings.tasks:
        say(tasks_text(run.findings.tasks))
    if run.findings.prompts:
        say(f"\nThe report has both models' answers to your {len(run.findings.prompts)} prompt(s).")


def _gates(settings: Settings, run: Run, folder: Path) -> list[Gate]:
    """The user's limits beside the kept model's figures. Those on scores hold for each scored file."""
    options, gates = settings.options, []
    for table in run.tables:
        scores, file = table[run.kept].scores, table.scored_on if len(run.tables) > 1 else None
        limits = {
            "max_perplexity": (options.max_perplexity, scores.perplexity),
            "max_kl": (options.max_kl, scores.kl),
        }
        gates += [
            Gate(name, limit, value, value <= limit, file) for name, (limit, value) in limits.items() if limit
        ]
    if options.max_size:
        limit, size = parse_size(options.max_size), run.result.weight_bytes
        if settings.quantization.grid == MIXED:
            size = (folder / GGUF.output_name).stat().st_size
        gates.append(Gate("max_size", limit, size, size <= limit))
    return gates


def _require_success(run: Run, would_push: bool) -> None:
    """A fine-tune has to have learned its data, and any run to meet its gates."""
    fate = f"The model is kept{' but not pushed' * would_push}"
    if run.shortfall is not None:
        remedy = (
            "another --learning_rate, or more data" if run.ran_away_at is None else "a lower --learning_rate"
        )
        raise GateMissed(f"{run.shortfall} {fate}: try {remedy}.")
    if missed := [gate for gate in run.gates if not gate.passed]:
        more = "more data or --num_train_epochs" if run.objective == "finetune" else "more --train_tokens"
        remedy = more + ", or more bits" * (not run.is_baseline)
        if run.objective == "finetune" and any(gate.name == "max_kl" for gate in missed):
            remedy = "a higher --distill_weight or a lower --learning_rate, since KL grows as a model learns"
        raise GateMissed(f"{'; '.join(map(str, missed))}. {fate}: try {remedy}.")


def repeatable_settings(context: RunContext) -> dict[str, Any]:
    """The flags that make the run's model again, as its card and its manifest record them.

    They are the user's, with all that the run chose by the clock, the memory or the device. Local paths are
    cut to their last part.
    """
    options, source, setup = context.settings.options, context.model.source, context.setup
    unused = {"max_minutes", *(() if options.has_data else options.reading_flags())}
    given = {name: value for name, value in context.settings.deciding().items() if name not in unused}
    precision = {torch.bfloat16: {"bf16": True}, torch.float16: {"fp16": True}}
    chosen = {
        "objective": options.objective,
        "train_tokens": context.output.progress["tokens"],  # None for all of the data
        "calibration_tokens": _recorded_split(context),
        "cache_teacher": False if setup.has_live_teacher else None,
        "train_mode": None if context.is_float else setup.train_mode,
        "num_train_epochs": None if setup.trains else 0,
        "optim": setup.optim,
        "per_device_train_batch_size": setup.batch_rows,
        "gradient_accumulation_steps": setup.accumulation,
        "gradient_checkpointing": setup.checkpointing or None,
        **precision.get(compute_dtype(context.arguments), {"bf16": False}),
        "fsdp": "true" if context.layout.is_sharded else None,
        "seed": context.arguments.seed,
        "model_revision": source.revision,  # a branch moves on
    }
    if source.manifest is None and (ancestor := source.ancestor) and ancestor.revision:
        # A folder in the Hub's cache has only a commit for its last part.
        chosen |= {"model_name_or_path": ancestor.name, "model_revision": ancestor.revision}
        chosen["subfolder"] = ancestor.subfolder or None
    if given.get("delimiter") == "\t":  # a pasted tab does not reach the shell
        chosen["delimiter"] = "tab"
    return Redactor(given | {name: value for name, value in chosen.items() if value is not None}).settings


def _recorded_split(context: RunContext) -> int | None:
    """The `--calibration_tokens` that repeats a run. None if its budget leaves no choice."""
    corpus, given = context.corpus, context.settings.options.calibration_tokens
    if context.set_aside:
        return context.tokens_set_aside
    if given:
        return min(given, corpus.training_tokens)
    is_resumed_unsplit = context.output.progress.get("named") or "set_aside" not in context.output.progress
    return (
        corpus.training_tokens if is_resumed_unsplit and corpus.set_aside(context.layout.processes) else None
    )


def launch_command(script: str, processes: int) -> str:
    """The script, after its launcher if there were several processes: their number decides the batches."""
    if processes == 1:
        return script
    program = shlex.quote(Redactor({}).name(script)) if script.endswith(".py") else f"--no_python {script}"
    return f"accelerate launch --multi_gpu --num_processes {processes} {program}"


def _hardware(device: torch.device) -> str:
    """The device and the version of torch, on which the last bits of the weights depend."""
    if device.type == "cpu":
        return f"a CPU with {torch.get_num_threads()} thread(s) and torch {torch.__version__}"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{name} with torch {torch.__version__}"
