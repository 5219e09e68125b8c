import shutil

from safetensors.torch import load_file

from hf_qat.cli import main
from tests import tiny
from tests.data.samples import chat, write


def test_a_fine_tune_on_chats_resumes_exactly_within_an_epoch_and_after_one(source, tmp_path):
    tiny.chat_tokenizer().save_pretrained(model := shutil.copytree(source("gpt2"), tmp_path / "model"))
    data = write(tmp_path / "a.jsonl", [{"messages": chat(f"Q{n}", "so " * n)} for n in range(1, 9)])
    words = f"train --model_name_or_path {model} --train_file {data} --objective finetune --save_steps 1 "
    words += "--learning_rate 1e-3 --num_train_epochs 2 --gradient_accumulation_steps 2 "
    words += "--max_new_tokens 2 --output_dir"
    main([*words.split(), str(tmp_path / "whole")])
    steps = len(list(tmp_path.glob("whole/checkpoint-*")))
    for step in steps // 2, steps // 2 + 1:
        resuming = ["--resume_from_checkpoint", str(tmp_path / f"whole/checkpoint-{step}")]
        main([*words.split(), str(tmp_path / str(step)), *resuming])
        tiny.assert_same(*(load_file(tmp_path / name / "model.safetensors") for name in ("whole", str(step))))
    assert steps >= 6
