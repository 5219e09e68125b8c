"""The recipe in each layout, on real processes."""

import json
import os
import shutil
import signal
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import Schedule1F1B
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, TrainerCallback

from hf_qat import load_packed
from hf_qat.cli import main
from hf_qat.evaluation.generation import generate_answers
from hf_qat.layers.offloading import is_placeholder
from hf_qat.layers.shards import whole
from hf_qat.recipe import Job, parse_settings
from hf_qat.training import sequence_trainer
from hf_qat.training.parallel.placement import local
from tests import processes, tiny
from tests.data.samples import chat, write

# Each has a global batch of 8 rows.
LAYOUTS = {
    "one": (1, "--per_device_train_batch_size 8"),
    "ddp": (2, "--per_device_train_batch_size 4"),
    "fsdp": (2, "--fsdp true --per_device_train_batch_size 2 --gradient_accumulation_steps 2"),
    "2x2": (4, "--pipeline_stages 2 --per_device_train_batch_size 2 --gradient_accumulation_steps 2"),
}


def flags(model, folder, layout, more="", length=True):
    words = ["--model_name_or_path", model, "--output_dir", folder, "--use_cpu", "--bf16=false"]
    return [*map(str, words), *["--max_length=32"] * length, *LAYOUTS[layout][1].split(), *more.split()]


def first_gradients(words, layout):
    found = {}

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **context):
            parameters = {
                name: each for name, each in model.named_parameters() if not is_placeholder(local(each))
            }
            found["gradients"] = {
                n: whole(p.grad).clone() for n, p in parameters.items() if p.grad is not None
            }
            found["share"] = sum(local(p).numel() for p in parameters.values()) / model.num_parameters()
            found["world"] = torch.distributed.get_world_size() if layout != "one" else 1
            trainer = found["trainer"]
            assert isinstance(getattr(trainer, "model_wrapped", None), DistributedDataParallel) == (
                layout == "ddp"
            )
            assert any(isinstance(each, FSDPModule) for each in model.modules()) == (layout == "fsdp")
            assert layout != "2x2" or isinstance(trainer.placement.schedule, Schedule1F1B)

    class Watched(Job):
        def supervising(self, trainer):
            found["trainer"] = trainer
            return super().supervising(trainer)

    if layout != "one":  # so that recomputed activations are held to kept ones
        sequence_trainer.LONG_EXAMPLE = 0
    with Watched(parse_settings(words)) as job:
        rows = job.prepare_data()
        job.train(job.load_model(), *rows, callbacks=[Watch()])
    return found["gradients"], found["share"], found["world"]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("\n\n".join(tiny.sentences(300)))
    return tmp_path / "text.txt"


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", "--embedding_bits 4 --gradient_checkpointing --train_tokens 256 --train_file {text}"),
        # One step holds all chats: in padded batches, in one that is longer than the rest, and with fillers.
        ("gpt2", "--objective finetune --max_grad_norm 0.1 --distill_weight 0.5 --train_file {chats} {step}"),
    ],
    ids=["text", "chats"],
)
@pytest.mark.slow("text")
def test_gradients_are_those_of_one_process(architecture, settings, source, text, tmp_path):
    changes = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "max_position_embeddings": 1024}
    saved = source(architecture, num_hidden_layers=4, **changes if architecture == "gpt2" else {})
    tiny.chat_tokenizer().save_pretrained(model := shutil.copytree(saved, tmp_path / "model"))
    rows = [{"messages": chat(f"Q{n}", "so " * n)} for n in (1, 2, 3, 4, 6, 40, 50, 60, 200)]
    rows.append({"messages": chat("Once more", "no " * 180)})  # only one of the two may be held out
    step, expected = "--per_device_train_batch_size 1 --gradient_accumulation_steps 4", None
    settings = settings.format(text=text, chats=write(tmp_path / "chats.jsonl", rows), step=step)
    for layout, (world, _) in LAYOUTS.items():
        words = flags(model, tmp_path / layout, layout, settings, length=architecture == "llama")
        results = processes.run(world, first_gradients, words, layout)
        expected = expected or results[0][0]
        assert {name for gradients, _, _ in results for name in gradients} == set(expected)
        for gradients, share, found_world in results:
            torch.testing.assert_close(
                gradients, {name: expected[name] for name in gradients}, atol=1e-5, rtol=0
            )
            assert found_world == world and (share <= 0.7) == (layout in ("fsdp", "2x2"))


@pytest.mark.parametrize("objective", ["distill", "finetune"])
@pytest.mark.slow("finetune")
def test_every_layout_trains_in_bf16(objective, source, text, tmp_path):
    more, expected = f"--bf16=true --objective {objective} --train_file {text} --train_tokens 256", None
    for layout, (world, _) in LAYOUTS.items():
        words = flags(source("llama", num_hidden_layers=4), tmp_path / layout, layout, more)
        for gradients, _, _ in processes.run(world, first_gradients, words, layout):
            expected = expected or gradients
            ours, ones = (
                torch.cat([each[name].flatten() for name in gradients]) for each in (gradients, expected)
            )
            assert (ours - ones).norm() < 0.1 * ones.norm()


def last_weights(words):
    found = {}

    class Watch(TrainerCallback):
        def on_train_end(self, *args, model, **context):
            named = model.named_parameters()
            found.update(
                {name: whole(each).clone() for name, each in named if not is_placeholder(local(each))}
            )

    with Job(parse_settings(words)) as job:
        rows = job.prepare_data()
        job.train(job.load_model(), *rows, callbacks=[Watch()])
    return found


def test_fresh_tokens_and_a_live_teacher_give_the_weights_of_one_process(source, tmp_path):
    model, expected = source("gpt2", num_hidden_layers=4, tie_word_embeddings=False), None
    more = "--train_tokens 384 --calibration_tokens 128 --cache_teacher false --max_steps 8 --optim sgd"
    for layout in "one", "fsdp", "2x2":
        for weights in processes.run(
            LAYOUTS[layout][0], last_weights, flags(model, tmp_path / layout, layout, more)
        ):
            expected = expected or weights
            torch.testing.assert_close(weights, {name: expected[name] for name in weights}, atol=1e-6, rtol=0)


def train(words):
    main(["train", *words])


def train_until_killed_in_a_write(words):
    """The second rank dies with its file of a checkpoint cut short, once the others have got ahead."""

    def save(content, file, whole=torch.save):
        whole(content, file)
        if "checkpoint-6" in (path := str(getattr(file, "name", "") if hasattr(file, "write") else file)):
            os.truncate(path, 10)
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)

    if os.environ["RANK"] == "1":
        torch.save = save
    train(words)


@pytest.mark.parametrize(
    ("layout", "architecture", "settings"),
    [
        ("ddp", "llama", "--activations int8-static"),
        ("fsdp", "gpt2", "--embedding_bits 4 --train_mode lora"),
        ("2x2", "llama", "--embedding_bits 4 --max_size 60kB"),
    ],
)
@pytest.mark.slow("2x2", "fsdp")
def test_a_killed_rank_ends_the_job_and_it_resumes_exactly(layout, architecture, settings, source, tmp_path):
    world, more = LAYOUTS[layout][0], f"{settings} --train_tokens 1024 --max_steps 12 --save_steps 3"
    (tmp_path / "p.txt").write_text("The cat")
    more += f" --prompts {tmp_path / 'p.txt'} --max_new_tokens 4"
    words = {name: flags(source(architecture), tmp_path / name, layout, more) for name in ("whole", "broken")}
    processes.run(world, train, words["whole"])
    record = json.loads((tmp_path / "whole/run.json").read_text())
    scores = {result["stage"]: result["scores"]["kl"] for result in record["results"]}
    assert scores["trained"] != scores["calibrated"] < 0.8 * scores["round-to-nearest"]
    float_model, tokenizer = AutoModelForCausalLM.from_pretrained(source(architecture)), tiny.tokenizer()
    (expected,) = generate_answers(float_model, tokenizer, [tokenizer.encode("The cat")], 4)
    assert record["findings"]["prompts"][0]["reference"]["text"] == expected.text
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    assert tiny.kl(stock, load_packed(tmp_path / "whole")) < 1e-4
    if layout == "2x2":
        assert (stock.config.pipeline_stages, stock.config.replicas) == (2, 2)

    for each in processes.start(world, train_until_killed_in_a_write, words["broken"], folder=tmp_path):
        each.join(60)
        assert each.exitcode
    processes.run(world, train, words["broken"])
    resumed = json.loads((tmp_path / "broken/run.json").read_text())
    assert resumed["results"] == record["results"]
    for file in [
        "model.safetensors",
        *(f"checkpoint-12/{f.name}" for f in tmp_path.glob("whole/*-12/*.safetensors")),
    ]:
        tiny.assert_same(*(load_file(tmp_path / name / file) for name in words))


@pytest.mark.parametrize(
    ("processes_", "settings", "message"),
    [
        (3, "--pipeline_stages 2", "does not divide 3"),
        (4, "--pipeline_stages 4", "more than the model's blocks"),
        (2, "--pipeline_stages 2 --fsdp true", "keep one"),
        (2, "--pipeline_stages 2 --gradient_accumulation_steps 1", "a micro-batch for each stage"),
        (2, "--fsdp true --optim adafactor", "cannot be sharded"),
        (2, "--fsdp true --eval_steps 2", "has no effect"),
        (2, "--fsdp offload", "use true or false"),
        (2, "--deepspeed zero.json", "FSDP2"),
    ],
)
def test_layouts_that_cannot_work_are_refused(processes_, settings, message, source, capsys):
    with pytest.raises(SystemExit):
        main(["plan", "--model_name_or_path", source(), f"--num_processes={processes_}", *settings.split()])
    assert message in capsys.readouterr().err
