"""The float model's outputs on the scoring texts."""

from functools import lru_cache

from transformers import AutoTokenizer

from hf_qat.evaluation.measure import Measure
from hf_qat.evaluation.scoring import WINDOW_LENGTH, Reference
from hf_qat.integrations.transformers.load import load_float


@lru_cache(maxsize=2)
def references_of(name: str, texts: tuple[str, ...], length: int, count: int) -> dict[str, Reference]:
    model, tokenizer, references = load_float(name), AutoTokenizer.from_pretrained(name), {}
    for label, _, path in (text.partition("=") for text in texts):
        files = Measure(tokenizer, [model], length, windows=count).read([path])
        references[label if length == WINDOW_LENGTH else f"{label} at {length:,}"] = Reference(model, files)
    return references
