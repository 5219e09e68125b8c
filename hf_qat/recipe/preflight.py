"""All that a run checks and decides before its work begins, gathered in a `RunContext`."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from hf_qat import ranks
from hf_qat.calibration.gguf_mix import GGUFMix
from hf_qat.calibration.mixed_precision import SizeLimit
from hf_qat.errors import QATError
from hf_qat.evaluation.evidence import Examiner
from hf_qat.evaluation.measure import Measure
from hf_qat.evaluation.scored import Scored
from hf_qat.evaluation.scoring import require_same_vocabulary, shared_context
from hf_qat.grids.scheme import MIXED
from hf_qat.integrations.launcher import connect_cpus, undo_launchers_thread_limit
from hf_qat.integrations.transformers.config import QATConfig
from hf_qat.integrations.transformers.language_model import LanguageModel, load_for_scoring
from hf_qat.integrations.transformers.offloaded import Offloading, load_saved, load_teacher
from hf_qat.integrations.transformers.trainer import ONE_GPU
from hf_qat.kernels.device import computing_in
from hf_qat.layers.plan import make_plan
from hf_qat.layers.resuming import with_positive_scales
from hf_qat.layers.summary import gibibytes
from hf_qat.log import logger, silenced
from hf_qat.recipe.arguments import (
    DDP_TIMEOUT_SECONDS,
    device_of,
    has_own_precision,
    process_layout,
    training_arguments,
)
from hf_qat.recipe.budget import token_budget, without_idle_training
from hf_qat.recipe.data import (
    Corpus,
    announce_corpus,
    read_corpus,
    sequence_length,
)
from hf_qat.recipe.footprint import Setup, Streaming
from hf_qat.recipe.memory import MemoryPlan
from hf_qat.recipe.output import Identity, OutputFolder
from hf_qat.recipe.precision import needs_fp32
from hf_qat.recipe.settings import RecipeOptions, Settings
from hf_qat.serialization.folder import read_json
from hf_qat.serialization.hub import HubRepository
from hf_qat.serialization.lineage import default_teacher
from hf_qat.serialization.source import Source
from hf_qat.serialization.weight_files import WeightFiles, require_finite
from hf_qat.targets.table import TARGETS, check_target
from hf_qat.training.arguments import compute_dtype, data_seed
from hf_qat.training.parallel.layout import ProcessLayout

Value = TypeVar("Value")
Mixer = GGUFMix | SizeLimit
FRESH_TOKENS = "FreshTokens"
"""Among the `stateful_callbacks` of a checkpoint whose run trains on fresh tokens."""
_NOT_OF_THE_BASELINE = ("calibration_tokens", "scale_learning_rate", "teacher", "compare_float")


@dataclass(frozen=True)
class RunContext:
    """What every step of a run works from."""

    settings: Settings
    """The user's, with the choices of memory planning and the scheme of a saved model filled in."""
    arguments: TrainingArguments
    layout: ProcessLayout
    setup: Setup
    streaming: Streaming
    is_float: bool
    """Whether the run is the float baseline, which quantizes nothing."""
    model: LanguageModel
    teacher: LanguageModel
    corpus: Corpus
    set_aside: int
    """The sequences that only calibration sees. Where there are any, training's tokens are fresh."""
    measure: Measure
    eval_files: list[Scored]
    mixer: Mixer | None
    output: OutputFolder
    examiner: Examiner | None
    """It runs `--prompts` and `--tasks`. Only the first rank has it, and the repository."""
    repository: HubRepository | None

    @property
    def tokens_set_aside(self) -> int:
        return int(self.corpus.sequences.bounds[self.set_aside])

    def autocast(self) -> AbstractContextManager[object]:
        return computing_in(compute_dtype(self.arguments), self.arguments.device)

    def load_teacher(self, scratch: Path) -> PreTrainedModel:
        """`scratch` is a folder for offloaded blocks. With a split layout, all ranks must call."""
        offloading = self.offloading(scratch) if self.streaming.teacher else None
        if offloading and self.corpus.prepared is None:  # sampling reads each block for every position
            offloading = replace(offloading, is_pinned=self.arguments.device.type == "cuda")
        return load_teacher(self.teacher.source, self.setup.train_mode, self.arguments.device, offloading)

    def load_for_scoring(self, source: Source, scratch: Path | None = None) -> PreTrainedModel:
        """A saved model, computing in fp32. Any one rank may call."""
        if not self.streaming.scored:
            return load_for_scoring(source, self.arguments.device)
        offloading = self.offloading((scratch or self.output.work) / "scored", may_share=False)
        return load_saved(source, self.arguments.device, offloading)

    def offloading(self, folder: Path, may_share: bool = True) -> Offloading:
        """How a model is offloaded, with `folder` for its blocks if they go to disk."""
        is_shared, rounds = may_share and self.layout.is_split, self.streaming.rounds
        if self.layout.is_split and not is_shared:
            rounds *= self.layout.processes
        own = folder if is_shared else folder / str(ranks.index())
        return Offloading(own if self.streaming.on_disk else None, rounds, is_shared)

    def candidate_folder(self, name: str) -> Path:
        return self.output.work / "stages" / name

    def load_candidate(self, name: str) -> PreTrainedModel:
        return self.load_for_scoring(self.model.source.beside(self.candidate_folder(name)))


def preflight(settings: Settings, is_float: bool = False) -> RunContext:
    """Checks the flags, the models, the data and the output folder, and writes nothing.

    A run that is resumed keeps what it chose the first time by the free memory and by the clock.
    """
    layout, settings = process_layout(settings)
    context = _context_for(settings, layout, is_float)
    if _must_leave_autocast(context):  # it comes last, since it reads weights
        in_fp32 = replace(settings, training={**settings.training, "bf16": False})
        return _context_for(in_fp32, layout, is_float)
    return context


def _must_leave_autocast(context: RunContext) -> bool:
    device, dtype = context.arguments.device, compute_dtype(context.arguments)
    if dtype == torch.float32 or has_own_precision(context.settings) or context.streaming.teacher:
        return False
    if (begun := context.output.begun(_machine(context.layout, device))) is not None:
        return bool(begun.get("in_fp32"))
    mode, length = context.setup.train_mode, context.corpus.sequences.length
    return ranks.first_does(partial(needs_fp32, context.teacher, mode, device, dtype, length))


def _context_for(settings: Settings, layout: ProcessLayout, is_float: bool) -> RunContext:
    options = settings.options
    model, teacher, length = open_models(options)
    mixer = None
    if is_float:
        _check_baseline(settings, model, layout)
    else:
        settings = settings.starting_from(model.source, model.skeleton)
        _check_scheme(settings, model, layout)
        mixer = make_mixer(settings, model.source, model.skeleton)

    # A job that cannot fit in memory is refused before its data is read.
    given, device = settings.training, device_of(settings)
    if device.type == "cpu" and layout.processes > 1:
        connect_cpus(given.get("ddp_backend") or "gloo", given.get("ddp_timeout", DDP_TIMEOUT_SECONDS))
    is_saved = teacher.source.manifest is not None
    plan_memory = partial(
        MemoryPlan, skeleton=model.skeleton, layout=layout, is_float=is_float, has_saved_teacher=is_saved
    )
    memory = plan_memory(settings)  # its TrainingArguments connect the ranks
    inputs, machine = [model.name, teacher.name], _machine(layout, memory.arguments.device)
    output = OutputFolder(given["output_dir"], settings.public(), inputs, options.overwrite_output_dir)
    if (begun := output.earlier("setup", machine)) is None or not Setup(**begun).trains:
        settings = without_idle_training(settings, model.source, layout, device)
        memory = memory if settings is memory.settings else plan_memory(settings)
    has_same_limit = output.earlier("device_memory", machine) == options.memory_limit
    earlier = begun if has_same_limit else None
    setup = ranks.first_does(partial(memory.setup_for_run, earlier))
    if device.type == "cpu":
        undo_launchers_thread_limit()

    # The data is read, and memory is planned again for its amount and its longest example.
    arguments = training_arguments(fitted := setup.applied_to(settings), length, layout)
    budget = partial(token_budget, fitted, arguments, model, teacher, length, memory.streaming(setup).teacher)
    tokens = output.earlier("tokens", machine) or ranks.first_does(budget)
    skeletons = model.skeleton, teacher.skeleton
    seed, longest = data_seed(arguments), shared_context(*skeletons)
    corpus = read_corpus(options, model.tokenizer, length, tokens, seed, longest)
    if corpus.prepared is not None:
        memory = plan_memory(settings, data=corpus.prepared.training)
        setup = ranks.first_does(partial(memory.setup_for_run, earlier))
        arguments = training_arguments(fitted := setup.applied_to(settings), length, layout)
    if memory.asked.trains and not setup.trains and mixer is None and _is_calibrated(settings, model):
        raise QATError(f"{model.name} is calibrated already, and no training mode fits: use a larger device.")
    if setup != memory.asked:
        logger.info("To fit in %s, using %s.", gibibytes(memory.available), setup.flags())
    for note in memory.notes(setup):
        logger.info("%s", note)
    if corpus.training_count < layout.processes:
        raise QATError(
            f"{corpus.training_count} sequences cannot be shared among {layout.processes} processes: "
            "add data or raise --train_tokens, or launch fewer."
        )
    model.require_rows_for(corpus.sequences.tokens)
    if options.compare_float:
        _check_compare_float(setup, model, layout)

    has_both_steps = setup.trains and (
        options.calibration_tokens or mixer or not _is_calibrated(settings, model)
    )
    measure = Measure(model.tokenizer, skeletons, options.max_length, options.max_eval_samples)
    return RunContext(
        settings=fitted,
        arguments=arguments,
        layout=layout,
        setup=setup,
        streaming=ranks.gathered(memory.streaming(setup))[0],
        is_float=is_float,
        model=model,
        teacher=teacher,
        corpus=corpus,
        set_aside=corpus.set_aside(layout.processes)
        if has_both_steps and _may_split(settings, output, machine)
        else 0,
        measure=measure,
        eval_files=measure.read(options.eval_file or [], options, options.has_data),
        mixer=mixer,
        output=output,
        repository=_on_first_rank(lambda: _open_repository(given, arguments)),
        examiner=_on_first_rank(lambda: Examiner(options, options, model.tokenizer, list(skeletons))),
    )


def open_models(options: RecipeOptions) -> tuple[LanguageModel, LanguageModel, int]:
    """The model, its teacher and the length of a sequence."""
    model = teacher = LanguageModel.open(options.source())
    if (source := teacher_source(options, model.source)) is not model.source:
        teacher = LanguageModel.open(source)
        require_same_vocabulary(model, teacher)
    length = sequence_length(model.skeleton, options.max_length)
    return model, teacher, sequence_length(teacher.skeleton, length)


def teacher_source(options: RecipeOptions, source: Source) -> Source:
    """By default, a fine-tune is its own teacher."""
    if options.teacher is not None:
        return source.beside(options.teacher)
    return source if options.objective == "finetune" else default_teacher(source)


def make_mixer(settings: Settings, source: Source, skeleton: PreTrainedModel) -> Mixer | None:
    """What will choose the layers' schemes, if any are left open. It refuses a size that is out of reach."""
    config, limit = settings.quantization, settings.options.max_size
    if config.grid != MIXED:
        return SizeLimit(limit, skeleton, skeleton.dtype, config) if limit else None
    if source.manifest is not None and source.manifest.settings.get("grid") == MIXED and not limit:
        return None  # the trained codes stay
    mix = GGUFMix(limit, source, skeleton, config, mixes_embeddings="embedding_bits" not in settings.given)
    return mix if mix.tensors else None


def open_output(context: RunContext) -> dict[str, Any] | None:
    """Locks the output folder and takes up its progress. Returns the run's record if it has finished."""
    output, arguments = context.output, context.arguments
    machine, dtype = _machine(context.layout, arguments.device), compute_dtype(arguments)
    chosen = {"setup": asdict(context.setup), "tokens": context.corpus.budget, "machine": machine}
    chosen |= {"device_memory": context.settings.options.memory_limit, "set_aside": context.set_aside}
    chosen["in_fp32"] = dtype == torch.float32
    if (record := output.open(_identity(context), **chosen)) is not None:
        logger.info("%s holds the result of this run already.", output.path)
        return record
    announce_corpus(context.corpus, context.set_aside)
    place = arguments.device.type, dtype, context.layout, torch.get_num_threads()
    logger.info("Computing on %s in %s: %s, with %d CPU threads.", *place)
    if arguments.device.type == "cuda" and context.layout.processes == 1 and torch.cuda.device_count() > 1:
        logger.warning("%s", ONE_GPU)
    return None


def _identity(context: RunContext) -> Identity:
    """A change to what is hashed here keeps every unfinished run on disk from resuming."""

    def digest(described: object) -> str:
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def model_identities() -> dict[str, str]:
        by_name: dict[str, str] = {}  # a model and its teacher may be two revisions under one name
        for source in dict.fromkeys((context.model.source, context.teacher.source)):
            require_finite(WeightFiles(source.weight_files()).items(), source.name)
            by_name[source.name] = by_name.get(source.name, "") + source.identity
        return by_name

    settings, arguments = context.settings, context.arguments
    given = ranks.first_does(model_identities), context.corpus.fingerprint
    scored = [each.ids.tolist() for file in context.eval_files for each in file.all_sequences()] or None
    flags = sorted(settings.deciding().items())
    if settings.options.chat_template:  # its file may change under one name
        flags.append(("template", context.model.tokenizer.chat_template))
    if settings.quantization.grid == MIXED:  # as a target's default, it is not among the flags
        flags.append(("grid", MIXED))
    before_training = [(name, value) for name, value in flags if name not in settings.training]
    before_training += [("set_aside", context.set_aside)] * bool(context.set_aside)
    place = _machine(context.layout, arguments.device)
    machine = version("hf-qat"), place, compute_dtype(arguments), context.setup.train_mode
    return Identity(
        inputs=digest(((*given, scored), flags)),
        calibration=digest((given, before_training, machine)),
        training=digest((machine, context.setup)),
    )


def _machine(layout: ProcessLayout, device: torch.device) -> str:
    return f"{layout} on {device.type}"


def _check_scheme(settings: Settings, model: LanguageModel, layout: ProcessLayout) -> None:
    """Refuses a scheme that does not suit the model, a `--target`, or the checkpoint to resume from."""
    saved = model.source.manifest
    plan = make_plan(model.skeleton, settings.quantization, saved.schemes if saved else None)
    for name in settings.quantization.target:
        with silenced():  # loading gives the warnings
            check_target(name, model.skeleton, plan.schemes, model.source)
        if settings.options.max_size and (target := TARGETS[name]).needs_one_scheme:
            raise QATError(
                f"--max_size mixes bit widths, and {target.title} holds only one: drop one of the two."
            )
    folder = _named_checkpoint(settings)
    if not folder or layout.is_split:  # a sharded checkpoint has no manifest
        return
    manifest = Source.open(folder).require_manifest()
    if settings.options.max_minutes is not None:
        tokens = manifest.settings.get("recipe", {}).get("train_tokens")
        raise QATError(f"--max_minutes would choose a new budget: resume with --train_tokens {tokens}.")
    resumable = plan.schemes, with_positive_scales(plan.schemes)
    is_mixed = (
        settings.options.max_size or settings.quantization.grid == manifest.settings.get("grid") == MIXED
    )
    if not is_mixed and manifest.schemes not in resumable:
        raise QATError(f"{folder} has other bits, groups or layers: resume with the flags of its run.")


def _is_calibrated(settings: Settings, model: LanguageModel) -> bool:
    """Whether the source is a saved model that keeps its scheme."""
    saved = model.source.manifest
    return (
        saved is not None
        and make_plan(model.skeleton, settings.quantization, saved.schemes).schemes == saved.schemes
    )


def _named_checkpoint(settings: Settings) -> str | None:
    folder = settings.training.get("resume_from_checkpoint")
    if folder and not Path(folder, TRAINER_STATE_NAME).is_file():
        raise QATError(f"{folder} is not a checkpoint: give --resume_from_checkpoint a checkpoint-N folder.")
    return folder


def _may_split(settings: Settings, output: OutputFolder, machine: str) -> bool:
    """A run that began on calibration's own tokens goes on with them: its checkpoints would fit no others."""
    if folder := _named_checkpoint(settings):
        return FRESH_TOKENS in read_json(Path(folder, TRAINER_STATE_NAME)).get("stateful_callbacks", {})
    return (begun := output.begun(machine)) is None or bool(begun.get("set_aside"))


def _check_baseline(settings: Settings, model: LanguageModel, layout: ProcessLayout) -> None:
    for name in (*inspect.signature(QATConfig).parameters, *_NOT_OF_THE_BASELINE):
        if name in settings.given:
            raise QATError(f"--{name} has no effect on the float baseline: drop it.")
    if settings.options.objective != "finetune":
        raise QATError("The float baseline has nothing to distil: drop --objective.")
    if model.source.manifest is not None:
        raise QATError(f"{model.name} is quantized: give the baseline a float model.")
    if layout.is_split:
        raise QATError("The float baseline cannot be split: drop FSDP and --pipeline_stages.")
    _named_checkpoint(settings)


def _check_compare_float(setup: Setup, model: LanguageModel, layout: ProcessLayout) -> None:
    mode, saved = setup.train_mode, model.source.manifest
    if layout.is_split:
        raise QATError("--compare_float cannot split its model: drop it, or FSDP and --pipeline_stages.")
    if mode != "full":
        raise QATError(
            f"--compare_float trains all weights, and this run has train_mode {mode}: drop it, or pass "
            "--train_mode full."
        )
    if saved is not None and any(scheme.activations for scheme in saved.schemes.values()):
        raise QATError(f"{model.name} rounds its activations, so it has no float form: drop --compare_float.")


def _open_repository(given: dict[str, Any], arguments: TrainingArguments) -> HubRepository | None:
    if not given.get("push_to_hub"):
        return None
    name, token = arguments.hub_model_id or Path(given["output_dir"]).resolve().name, given.get("hub_token")
    repository = HubRepository(name, token, arguments.hub_private_repo, arguments.hub_revision)
    repository.check_write_access()
    return repository


def _on_first_rank(make: Callable[[], Value]) -> Value | None:
    """The first rank's value, which stays there. Its refusal reaches all ranks."""
    made: list[Value] = []
    ranks.first_does(lambda: made.append(make()))
    return made[0] if made else None
