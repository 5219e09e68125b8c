from hf_qat.data.tokenizing import Tokenized
from hf_qat.evaluation.scored import Scored


def scored(rows, mask=None):
    """One file, whose units are these rows of tokens."""
    masks = [None] * len(rows) if mask is None else mask.numpy()
    return [Scored("rows", "", [[Tokenized(*row, "")] for row in zip(rows.numpy(), masks, strict=True)])]
