"""The kinds of data set. Training must get the batches that it gets in float."""

from itertools import count

from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import DataCollatorForLanguageModeling, DataCollatorWithFlattening, Trainer

from tests import tiny
from tests.twin.observing import Once, small, trained
from tests.twin.table import row


def table():
    return Dataset.from_dict(dict.fromkeys(("input_ids", "labels"), tiny.tokens(12).tolist()))


def masking():
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.mask_token = "<end>"
    collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=1)
    return {"train_dataset": table().remove_columns("labels"), "data_collator": collator}


@row(
    modes=["full", "lora"],
    cases={
        "short_generator": lambda: {"train_dataset": Once(tiny.dataset(20, 8))},
        "endless_generator": lambda: {"train_dataset": Once(tiny.dataset(1, seed=n)[0] for n in count())},
        "shuffled_stream": lambda: {
            "train_dataset": table().to_iterable_dataset(2).shuffle(0, buffer_size=4)
        },
        "collator_with_a_state": masking,
        "flattened": lambda: {"train_dataset": table(), "data_collator": DataCollatorWithFlattening()},
    },
)
def kind(side, data):
    return trained(side.trainer(small(side), {"max_steps": 5}, **data()))


@row(modes=["full"])
def own_loader(side):
    class WithOwnLoader(Trainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, batch_size=3)

    return trained(side.trainer(small(side), kind=WithOwnLoader, train_dataset=Once(tiny.dataset(30))))


@row(modes=["full"])
def generator_without_the_plugin(side):
    return trained(Trainer(small(side), side.arguments(), train_dataset=Once(tiny.dataset(8))))
