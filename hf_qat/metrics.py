"""The scores of `hf-qat eval` as `evaluate` modules. They work offline."""

from pathlib import Path

from hf_qat.errors import QATError
from hf_qat.evaluation import metrics as _folder
from hf_qat.evaluation.metrics.kl import KL
from hf_qat.evaluation.metrics.perplexity import Perplexity
from hf_qat.evaluation.metrics.top1_agreement import Top1Agreement

__all__ = ["KL", "Perplexity", "Top1Agreement", "path"]


def path(name: str) -> str:
    """What `evaluate.load` takes for "perplexity", "kl" or "top1_agreement"."""
    if name not in (Perplexity.key, KL.key, Top1Agreement.key):
        raise QATError(f"There is no metric {name!r}: use 'perplexity', 'kl' or 'top1_agreement'.")
    return str(Path(_folder.__file__).with_name(f"{name}.py"))
