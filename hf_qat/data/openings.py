"""The prompts from which a model writes its own training text."""

from itertools import cycle

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_qat.data.chats.template import ChatTemplate, TemplateRefusal
from hf_qat.data.tokenizing import added_bos, with_one_bos

FREE = -1
"""In a prompt, a position that the model fills."""
# Left to itself, a model writes English prose, and calibration then spends nothing on the rest of it.
_CODE = (
    "import os\nimport sys\n\n\nclass",
    "#include <stdio.h>\n#include <stdlib.h>\n\n",
    "    def __init__(self,",
    "import React from 'react';\n\n",
    "package org.example;\n\nimport java.",
    "        if not isinstance(",
    "<!DOCTYPE html>\n<html",
    "Solve for x: $\\frac{",
    "package main\n\nimport (\n",
    '{\n  "name": "',
    "import numpy as np\n\ndef",
    "#!/bin/bash\nset -e\n\n",
    "    for (int i = 0; i <",
    "CREATE TABLE",
    "use std::collections::HashMap;\n\n",
    "| Year | Name |",
)
_LANGUAGES = (
    "Die meisten Menschen wissen nicht, dass",
    "La historia de la ciudad comienza",
    "Il faut savoir que les habitants",
    "今天我们来谈一谈",
    "Известно, что большинство людей",
    "Als ich gestern nach Hause kam,",
    "Na semana passada, o governo",
    "Negli ultimi anni, molte persone",
    "昨日の午後、私は",
    "Het is al lang bekend dat",
    "Wiele osób nie wie, że",
    "오늘은 우리가 자주 쓰는",
    "من المعروف أن معظم",
    "Geçen hafta yapılan toplantıda",
    "आज हम जानेंगे कि",
    "Trong những năm gần đây,",
)


def make_prompts(tokenizer: PreTrainedTokenizerBase, count: int, length: int, seed: int) -> Tensor:
    """Makes prompts shaped `[count, length]`, in which all but the first few positions are `FREE`.

    Of every six, one opens a document, one code and one another language. The others are a random token,
    which spreads the text over topics and shows calibration many first tokens, whose activations are unlike
    any other's. For a chat model, two of those open a user's turn instead.
    """
    generator = torch.Generator().manual_seed(seed)
    ordinary = sorted(set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids))
    start = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.eos_token_id
    always_first = [] if (bos := added_bos(tokenizer)) is None else [bos]
    user_turn, texts = _user_turn(tokenizer), {2: cycle(_CODE), 4: cycle(_LANGUAGES)}
    prompts = torch.full((count, length), FREE)
    for index, choice in enumerate(torch.randint(len(ordinary), (count,), generator=generator).tolist()):
        opening, kind = [*always_first, ordinary[choice]], index % 6
        if kind in texts:
            ids = tokenizer(next(texts[kind]), add_special_tokens=False)["input_ids"]
            opening = [*always_first, *ids][: max(1, length // 4)]
        elif kind in (1, 3) and 0 < len(user_turn) <= length // 2:
            opening = user_turn
        elif kind == 0 and start is not None:
            opening = [start]
        prompts[index, : len(opening)] = torch.tensor(opening)
    return prompts


def _user_turn(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The chat template up to where the user speaks (as in Magpie, Xu et al. 2024)."""
    try:
        opening = ChatTemplate(tokenizer).sample()[0]
    except TemplateRefusal:  # there is none, or it takes no such chat
        return []
    return with_one_bos(tokenizer(opening, add_special_tokens=False)["input_ids"], added_bos(tokenizer))
