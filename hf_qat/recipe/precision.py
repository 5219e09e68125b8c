"""Whether a model bears the 16-bit arithmetic that the recipe would choose for it."""

import gc

import torch
from transformers import PreTrainedModel

from hf_qat.evaluation.scoring import token_kl
from hf_qat.integrations.transformers.language_model import LanguageModel
from hf_qat.integrations.transformers.offloaded import load_teacher
from hf_qat.kernels.device import computing_in, release_freed_memory
from hf_qat.layers.head import HeadSplit
from hf_qat.log import logger

_LARGEST_KL = 0.01
"""bf16 costs most models under 0.001, and the small Pythias about 0.15, which is more than 4 bits do."""
_PROBED_TOKENS = 128


def needs_fp32(
    teacher: LanguageModel, train_mode: str, device: torch.device, dtype: torch.dtype, length: int
) -> bool:
    """Loads the teacher and tries `dtype` on it, unless it was saved in that dtype."""
    if dtype in (torch.float32, teacher.dtype):
        return False
    kl = _autocast_kl(load_teacher(teacher.source, train_mode, device), dtype, min(length, _PROBED_TOKENS))
    gc.collect()  # a loaded model refers to itself
    release_freed_memory()
    if is_harmed := kl > _LARGEST_KL:
        logger.info("%s alone would cost %s a KL of %.2g, so this run is in fp32.", dtype, teacher.name, kl)
    return is_harmed


@torch.no_grad()
def _autocast_kl(model: PreTrainedModel, dtype: torch.dtype, length: int) -> float:
    """On random tokens, which show the harm as well as text does."""
    split, rows = HeadSplit(model), model.config.get_text_config().vocab_size
    tokens = torch.randint(rows, (1, length), generator=torch.Generator().manual_seed(0)).to(model.device)

    def logits(dtype: torch.dtype) -> torch.Tensor:
        with computing_in(dtype, model.device, cache=False):
            hidden, head = split.read(model, {"input_ids": tokens, "use_cache": False})
            return head.for_softmax().logits(hidden[0])

    return float(token_kl(logits(dtype).nan_to_num_(0, 0), logits(torch.float32)).mean())  # fp16 may overflow
