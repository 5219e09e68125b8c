"""The whole job, from flags to a packed model, for the scripts in `recipes/` and for `hf-qat train`."""

from hf_qat.recipe.baseline import BaselineJob
from hf_qat.recipe.console import as_command
from hf_qat.recipe.parsing import parse_settings
from hf_qat.recipe.quantizing import Job

__all__ = ["BaselineJob", "Job", "as_command", "parse_settings"]
