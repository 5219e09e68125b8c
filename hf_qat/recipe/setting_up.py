"""All that a run checks and decides before it reads any weights."""

import hashlib
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import torch

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.export.run import check_target
from hf_qat.formats.hub import HubRepository
from hf_qat.layers.plan import make_plan
from hf_qat.layers.summary import gibibytes
from hf_qat.log import logger, silenced
from hf_qat.recipe.arguments import check_checkpoint, training_arguments
from hf_qat.recipe.budget import training_tokens
from hf_qat.recipe.corpus import Corpus, evaluation_rows
from hf_qat.recipe.fitting import Fit
from hf_qat.recipe.launcher import undo_launchers_thread_limit
from hf_qat.recipe.layout import connect_cpus, take_layout
from hf_qat.recipe.memory import Setup
from hf_qat.recipe.models import identity_of, load_teacher
from hf_qat.recipe.output import Identity, OutputFolder
from hf_qat.recipe.settings import Settings
from hf_qat.recipe.source import Source, open_source
from hf_qat.training.arguments import compute_dtype, data_seed


class Preparation:
    """A run that is resumed keeps what it chose by memory and by the clock the first time."""

    def __init__(self, settings: Settings, is_float: bool) -> None:
        options = settings.options
        self.layout, settings = take_layout(settings)
        self.source = open_source(options.model_name_or_path)
        self.teacher = open_teacher(self.source, options.teacher)
        self.length = self.source.row_length(options.max_length)
        self.teacher.row_length(self.length)
        plan = None if is_float else make_plan(self.source.skeleton, settings.quantization)
        with silenced():  # loading gives the warnings
            for target in settings.quantization.target if plan else ():
                check_target(target, self.source.skeleton, plan.schemes if plan else {})
        if options.max_size and "gptq" in settings.quantization.target:
            raise QATError("--max_size mixes bit widths, and GPTQ holds only one: drop one of the two.")
        check_checkpoint(settings, None if self.layout.is_split else plan)

        connect_cpus(settings, self.layout)
        fit = Fit(settings, self.source.skeleton, self.layout, is_float)
        names = [self.source.name, self.teacher.name]
        folder = settings.training["output_dir"]
        self.output = OutputFolder(folder, settings.deciding(), names, options.overwrite_output_dir)
        self._machine = f"{self.layout} on {fit.device.type}"
        self._setup = ranks.first_does(lambda: self._choose_setup(fit))
        self.settings = fit.settings_for(self._setup)
        self.arguments = training_arguments(self.settings, self.length, self.layout)
        if self.arguments.device.type == "cpu":
            undo_launchers_thread_limit()

        self._tokens = self.output.earlier("tokens", self._machine) or ranks.first_does(self._budget)
        seed = data_seed(self.arguments)
        self.corpus = Corpus(options, self.source.tokenizer, self.length, self._tokens, seed)
        if self.corpus.training_rows < self.layout.processes:
            raise QATError(
                f"{self.corpus.training_rows} rows cannot be shared among {self.layout.processes} processes: "
                "raise --train_tokens, or launch fewer."
            )
        self.eval_rows = evaluation_rows(options, self.source.tokenizer, self.length)
        self.repository: HubRepository | None = None
        if settings.training.get("push_to_hub"):
            ranks.first_does(self._open_repository)

    def open_output(self) -> dict[str, Any] | None:
        """Returns the record of the same run, if that has finished already."""
        sources = {each.name: each for each in (self.source, self.teacher)}
        identities = ranks.first_does(lambda: {name: identity_of(each) for name, each in sources.items()})
        self.teacher_identity = identities[self.teacher.name]
        scored = None if self.eval_rows is None else self.eval_rows.tolist()
        settings, common = (
            sorted(self.settings.deciding().items()),
            (identities, self.corpus.fingerprint, scored),
        )
        machine = (version("hf-qat"), self._machine, compute_dtype(self.arguments), self._setup.train_mode)
        before_training = [(name, value) for name, value in settings if name not in self.settings.training]
        described = [(common, settings), (common, before_training, machine), (machine, self._setup)]
        identity = Identity(*(hashlib.sha256(repr(each).encode()).hexdigest() for each in described))
        return self.output.open(
            identity, setup=asdict(self._setup), tokens=self._tokens, machine=self._machine
        )

    def announce(self) -> None:
        self.corpus.announce()
        place = (
            self.arguments.device.type,
            compute_dtype(self.arguments),
            self.layout,
            torch.get_num_threads(),
        )
        logger.info("Computing on %s in %s: %s, with %d CPU threads.", *place)

    def _choose_setup(self, fit: Fit) -> Setup:
        if (earlier := self.output.earlier("setup", self._machine)) and fit.allows(Setup(**earlier)):
            return Setup(**earlier)
        setup = fit.choose()
        fit.require_disk(setup)
        if setup != fit.asked:
            logger.info("To fit in %s, using %s.", gibibytes(fit.memory), setup.flags())
        return setup

    def _budget(self) -> int | None:
        options, mode = self.settings.options, self._setup.train_mode
        if options.max_minutes is not None and self.layout.processes > 1:
            raise QATError("--max_minutes can time only one process: use --train_tokens.")
        return training_tokens(
            options,
            self.arguments,
            self.length,
            lambda: load_teacher(self.teacher, mode, self.arguments.device, None),
        )

    def _open_repository(self) -> None:
        name = self.arguments.hub_model_id or self.output.path.resolve().name
        self.repository = HubRepository(name, self.arguments.hub_token, self.arguments.hub_private_repo)


def open_teacher(source: Source, name: str | None) -> Source:
    if name is None and source.manifest is None:
        return source
    try:
        teacher = open_source(name or str(source.manifest and source.manifest.base_model))
    except QATError as error:
        if name is not None:
            raise
        raise QATError(
            f"The float model behind {source.name} cannot be found: name it with --teacher."
        ) from error
    source.require_same_vocabulary(teacher)
    return teacher
