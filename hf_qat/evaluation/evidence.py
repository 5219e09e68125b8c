"""The flags that ask for evidence beyond the scores: answers to prompts, and benchmark tasks."""

from dataclasses import dataclass, field
from pathlib import Path

from hf_qat.errors import QATError
from hf_qat.flags import flag


@dataclass
class Evidence:
    """None of these flags bears on the weights."""

    prompts: str | None = flag("A file of your own prompts, for the model and its reference to answer.")
    max_new_tokens: int = flag("The most tokens in an answer.", 256)
    tasks: list[str] | None = field(
        default=None, metadata={"help": "lm-evaluation-harness tasks: names, YAML files or folders of them."}
    )
    task_limit: int | None = flag("Run only the first so many questions of each task.")
    task_chat_template: bool = flag("Put the tasks' questions into the model's chat template.", False)

    def __post_init__(self) -> None:
        for name in "max_new_tokens", "task_limit":
            if (value := getattr(self, name)) is not None and value < 1:
                raise QATError(f"--{name} {value} cannot work: use at least 1.")
        if self.prompts is not None and not self.prompts.strip():
            raise QATError("--prompts names no file: give one, or drop the flag.")
        if self.tasks is not None:
            words = ([word] if Path(word).exists() else word.split(",") for word in self.tasks)
            self.tasks = list(dict.fromkeys(name.strip() for each in words for name in each if name.strip()))
            if not self.tasks:
                raise QATError("--tasks names no task: give one, such as arc_easy, or drop the flag.")
        for name in "task_limit", "task_chat_template":
            if getattr(self, name) and not self.tasks:
                raise QATError(f"--{name} has no task to apply to: add --tasks.")
