"""Through the real launcher, with the configs that we ship."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from hf_qat import load_packed
from tests import processes, tiny

ROOT = Path(__file__).parents[2]


def launch(*words):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = f"--main_process_port={probe.getsockname()[1]}"
    command = [sys.executable, "-m", "accelerate.commands.launch", port, *map(str, words)]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("config", sorted(ROOT.glob("recipes/accelerate/*.yaml")), ids=lambda path: path.name)
def test_accelerate_reads_the_configs(config):
    assert load_config_from_file(str(config)).num_processes >= 1


@pytest.mark.slow
def test_the_config_alone_chooses_the_layout(source, tmp_path):
    flags = [
        "--model_name_or_path",
        source(),
        "--output_dir",
        tmp_path,
        "--max_length=32",
        "--train_tokens=512",
    ]
    done = launch(
        "--config_file=recipes/accelerate/fsdp.yaml", "--num_processes=2", "recipes/int4.py", *flags
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("2 processes, sharded by FSDP2") == done.stdout.count("Kept the") == 1


@pytest.mark.slow
def test_a_launch_that_starts_one_process_for_two_is_refused(source, tmp_path):
    flags = ["--model_name_or_path", source(), "--output_dir", tmp_path]
    assert "started one" in launch("--cpu", "--num_processes=2", "recipes/int4.py", *flags).stderr


def run_example(*words):
    from examples.accelerate_loop import main

    main(*words)


def test_the_plain_loop_runs_on_two_processes(source, prepare, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(tiny.sentences(100)))
    processes.run(2, run_example, source(), tmp_path / "text.txt", tmp_path / "out")
    original, rows = tiny.build("llama"), tiny.tokenizer()(tiny.sentences(1), return_tensors="pt").input_ids
    assert tiny.kl(original, load_packed(tmp_path / "out"), rows) < tiny.kl(original, prepare(), rows)
