"""Scoring and monitoring with two processes."""

import multiprocessing
from datetime import timedelta

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler

from hf_qat.evaluation.scoring import Reference
from hf_qat.training import monitor
from tests import tiny
from tests.evaluation.rows import scored


def on_each_rank(rank, folder, original, model, arguments):
    cases = [scored(tiny.tokens(1)), scored(tiny.tokens(3))]  # with one row, a rank has none
    alone = [Reference(original, rows).score(model)[0] for rows in cases]
    figures = monitor.Monitor(model).measure()
    meeting = {"init_method": (folder / "meeting").as_uri(), "timeout": timedelta(seconds=60)}
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2, **meeting)
    for rows, expected in zip(cases, alone, strict=True):
        scores = [Reference(original, rows, shared=True).score(model)[0]] * 2
        torch.distributed.all_gather_object(scores, scores[0])
        assert scores[0] == scores[1] and scores[0].means() == pytest.approx(expected.means(), 1e-4)
        assert scores[0].losses == pytest.approx(expected.losses, 1e-4)

    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    monitor._SHARE_OF_TIME = rank  # left to their own clocks, the ranks would disagree on when to measure
    handler = CallbackHandler([monitor.MonitorCallback()], model, None, None, None)
    event = (arguments, TrainerState(max_steps=9, logging_steps=1), TrainerControl())
    handler.on_train_begin(*event)
    handler.on_step_begin(*event)
    for expected in (figures, {}):
        handler.on_log(*event, logs := {"loss": 1.0})
        assert logs == {"loss": 1.0, **expected}
    torch.distributed.destroy_process_group()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_two_ranks_get_the_figures_of_one(prepare, tmp_path):
    given = (tmp_path, tiny.build("llama"), tiny.disturb(prepare()), tiny.arguments(tmp_path))
    torch.multiprocessing.start_processes(on_each_rank, given, nprocs=2, start_method="fork")
