"""The whole job, from flags to a packed model, for the scripts in `recipes/` and for `hf-qat train`.

`settings` reads the flags. `preflight` checks them, with `arguments`, `data` and `memory`, and takes the
`output` folder. `training` makes candidates, `selection` scores them, and `delivery` ships the best.
"""

from hf_qat.recipe.job import BaselineJob, Job, as_command
from hf_qat.recipe.settings import parse_settings
from hf_qat.training.sequence_trainer import trainer_class

__all__ = ["BaselineJob", "Job", "as_command", "parse_settings", "trainer_class"]
