from collections import Counter
from itertools import accumulate

import pytest
import torch

from hf_qat import calibrate
from hf_qat.data.batching import Batches, calibration_batches, collated
from hf_qat.data.sequences import Sequences
from hf_qat.training.objective import Objective
from tests import tiny


def sequences_of(sizes, length=32):
    tokens, bounds = tiny.tokens(1, sum(sizes))[0], torch.tensor([0, *accumulate(sizes)])
    return Sequences(
        tokens, torch.ones(len(tokens), dtype=torch.bool).index_fill(0, bounds[:-1], False), bounds, length
    )


def labelled(batches):
    return [
        tuple(each[each >= 0].tolist()) for batch in batches for each in batch["labels"] if each.max() >= 0
    ]


def test_each_epoch_holds_every_sequence_once_in_an_order_of_its_own():
    sequences = sequences_of([*range(4, 40), 200])
    batches = Batches(sequences, 2, seed=0, multiple=4)
    second, first = ([batches[epoch * len(batches) + at] for at in range(len(batches))] for epoch in (1, 0))
    assert len(batches) % 4 == 0 and labelled(first) != labelled(second)
    assert (
        Counter(labelled(first))
        == Counter(labelled(second))
        == Counter(labelled(collated([each]) for each in sequences))
    )
    assert [batch["input_ids"].shape for batch in first if batch["input_ids"].numel() > 64] == [(1, 200)]


@pytest.mark.parametrize(("size", "updates"), [(48, 15), (300, 150), (512, 150)])
def test_a_batch_holds_no_more_chats_than_its_full_sequences_could(size, updates):
    assert len(Batches(sequences_of([size] * 300, 512), 2)) == updates


def test_a_last_batch_is_dropped_only_on_request():
    assert [len(Batches(sequences_of([32] * 7), 2, drop_last=drops)) for drops in (False, True)] == [4, 3]


def with_other_padding(batch):
    return {**batch, "input_ids": batch["input_ids"].where(batch["attention_mask"] == 1, 7)}


def test_padding_does_not_reach_calibration(prepare):
    batches, states = calibration_batches(sequences_of([*range(10, 42, 2)], 64), 8, 10_000, (0, 1)), []
    for given in batches, map(with_other_padding, batches):
        calibrate(model := prepare(activations="int8-static", bits=8), given)
        states.append(model.state_dict())
    torch.testing.assert_close(*states)


def test_padding_does_not_reach_the_balancing_loss():
    model = tiny.build("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    batch, objective = collated(list(sequences_of([20, 5]))), Objective(model, None)
    own = model(**batch).loss * (19 + 4)
    for each in batch, with_other_padding(batch):
        torch.testing.assert_close(objective(**each), own)


def test_a_long_example_keeps_few_activations_and_has_the_same_gradients():
    model, batch, kept, gradients = tiny.build("llama"), collated(list(sequences_of([60]))), [], []
    for beyond in 60, 59:
        kept.append(sizes := [])
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, to=sizes: to.append(t.numel()) or t, lambda t: t
        ):
            loss = Objective(model, None, recomputes_beyond=beyond)(**batch)
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients)
    assert sum(kept[1]) < sum(kept[0]) / 5
