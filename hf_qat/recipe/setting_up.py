"""All that a run checks and decides before it reads any weights."""

import hashlib
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import torch

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.evaluation.measure import Measure
from hf_qat.evaluation.scoring import shared_context
from hf_qat.export.run import check_target
from hf_qat.formats.hub import HubRepository
from hf_qat.formats.soundness import require_finite
from hf_qat.layers.plan import make_plan
from hf_qat.layers.summary import gibibytes
from hf_qat.log import logger, silenced
from hf_qat.recipe.arguments import check_checkpoint, training_arguments
from hf_qat.recipe.budget import training_tokens
from hf_qat.recipe.corpus import Corpus
from hf_qat.recipe.fitting import Fit
from hf_qat.recipe.launcher import undo_launchers_thread_limit
from hf_qat.recipe.layout import connect_cpus, take_layout
from hf_qat.recipe.memory import Setup
from hf_qat.recipe.models import load_teacher
from hf_qat.recipe.output import Identity, OutputFolder
from hf_qat.recipe.settings import Settings
from hf_qat.recipe.source import LanguageModel
from hf_qat.training.arguments import compute_dtype, data_seed


class Preparation:
    """A run that is resumed keeps what it chose by memory and by the clock the first time."""

    def __init__(self, settings: Settings, is_float: bool) -> None:
        options = settings.options
        self.layout, settings = take_layout(settings)
        self.model = LanguageModel.open(options.source())
        settings = settings if is_float else settings.starting_from(self.model.source, self.model.skeleton)
        self.teacher = self.model.teacher(options.teacher, options.objective)
        self.length = self.model.row_length(options.max_length)
        self.teacher.row_length(self.length)
        plan = None if is_float else make_plan(self.model.skeleton, settings.quantization)
        with silenced():  # loading gives the warnings
            for target in settings.quantization.target if plan else ():
                check_target(target, self.model.skeleton, plan.schemes if plan else {}, self.model.source)
        if options.max_size and "gptq" in settings.quantization.target:
            raise QATError("--max_size mixes bit widths, and GPTQ holds only one: drop one of the two.")
        check_checkpoint(settings, None if self.layout.is_split else plan)

        connect_cpus(settings, self.layout)
        fit = Fit(settings, self.model.skeleton, self.layout, is_float)
        names = [self.model.name, self.teacher.name]
        folder = settings.training["output_dir"]
        self.output = OutputFolder(folder, settings.public(), names, options.overwrite_output_dir)
        self._machine = f"{self.layout} on {fit.device.type}"
        self._fit_in(fit)  # a job that cannot fit is refused before its data is read
        if self.arguments.device.type == "cpu":
            undo_launchers_thread_limit()

        self._tokens = self.output.earlier("tokens", self._machine) or ranks.first_does(self._budget)
        seed = data_seed(self.arguments)
        context = shared_context(self.model.skeleton, self.teacher.skeleton)
        self.corpus = Corpus(options, self.model.tokenizer, self.length, self._tokens, seed, context)
        if (read := self.corpus.prepared) is not None:
            fit = Fit(settings, self.model.skeleton, self.layout, is_float, read.training)
            self._fit_in(fit)
        if self._setup != fit.asked:
            logger.info("To fit in %s, using %s.", gibibytes(fit.memory), self._setup.flags())
        if self.corpus.training_rows < self.layout.processes:
            raise QATError(
                f"{self.corpus.training_rows} rows cannot be shared among {self.layout.processes} processes: "
                "add data or raise --train_tokens, or launch fewer."
            )
        self.model.require_rows_for(self.corpus.given_tokens)
        skeletons = (self.model.skeleton, self.teacher.skeleton)
        self.measure = Measure(self.model.tokenizer, skeletons, options.max_length, options.max_eval_samples)
        self.eval_files = self.measure.read(options.eval_file or [], options, options.has_data)
        self.repository: HubRepository | None = None
        if settings.training.get("push_to_hub"):
            ranks.first_does(self._open_repository)

    def open_output(self) -> dict[str, Any] | None:
        """Returns the record of the same run, if that has finished already."""
        identities = ranks.first_does(self._identities)
        self.teacher_identity = ranks.first_does(lambda: self.teacher.source.identity)
        scored = [row.ids.tolist() for file in self.eval_files for row in file.all_rows()] or None
        settings, given = sorted(self.settings.deciding().items()), (identities, self.corpus.fingerprint)
        if self.settings.options.chat_template:  # its file may change under one name
            settings.append(("template", self.model.tokenizer.chat_template))
        machine = (version("hf-qat"), self._machine, compute_dtype(self.arguments), self._setup.train_mode)
        before_training = [(name, value) for name, value in settings if name not in self.settings.training]
        identity = Identity(
            inputs=_digest(((*given, scored), settings)),
            calibration=_digest((given, before_training, machine)),
            training=_digest((machine, self._setup)),
        )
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

    def _identities(self) -> dict[str, str]:
        """By name. A model and its teacher may be two revisions under one."""
        identities: dict[str, str] = {}
        for source in dict.fromkeys(each.source for each in (self.model, self.teacher)):
            require_finite(source.weight_files())
            identities[source.name] = identities.get(source.name, "") + source.identity
        return identities

    def _fit_in(self, fit: Fit) -> None:
        self._setup = ranks.first_does(lambda: self._choose_setup(fit))
        self.settings = fit.settings_for(self._setup)
        self.arguments = training_arguments(self.settings, self.length, self.layout)

    def _choose_setup(self, fit: Fit) -> Setup:
        if (earlier := self.output.earlier("setup", self._machine)) and fit.allows(Setup(**earlier)):
            return Setup(**earlier)
        setup = fit.choose()
        fit.require_disk(setup)
        return setup

    def _budget(self) -> int | None:
        options, mode = self.settings.options, self._setup.train_mode
        if options.max_minutes is not None and self.layout.processes > 1:
            raise QATError("--max_minutes can time only one process: use --train_tokens.")
        return training_tokens(
            options,
            self.arguments,
            self.length,
            lambda: load_teacher(self.teacher.source, mode, self.arguments.device, None),
        )

    def _open_repository(self) -> None:
        name = self.arguments.hub_model_id or self.output.path.resolve().name
        token, arguments = self.settings.training.get("hub_token"), self.arguments
        self.repository = HubRepository(name, token, arguments.hub_private_repo, arguments.hub_revision)
        self.repository.check_write_access()


def _digest(described: object) -> str:
    return hashlib.sha256(repr(described).encode()).hexdigest()
