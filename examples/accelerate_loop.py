"""QAT in a plain Accelerate loop: `accelerate launch examples/accelerate_loop.py MODEL TEXT_FILE OUTPUT`."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_qat import QATConfig, calibrate

LENGTH = 64


def main(name: str, text_file: str, output: str) -> None:
    accelerator = Accelerator(cpu=not torch.accelerator.is_available())
    model = AutoModelForCausalLM.from_pretrained(name, quantization_config=QATConfig())
    ids = AutoTokenizer.from_pretrained(name)(Path(text_file).read_text(), return_tensors="pt").input_ids[0]
    loader = accelerator.prepare(DataLoader(ids.unfold(0, LENGTH, LENGTH), batch_size=4, shuffle=True))

    # Every rank brings its own batches, and all end with the same grid.
    with accelerator.autocast():
        calibrate(model.to(accelerator.device), loader)

    scales = [each for key, each in model.named_parameters() if key.endswith("_log_gain")]
    others = [each for each in model.parameters() if each.requires_grad and each not in set(scales)]
    optimizer = torch.optim.AdamW(others, 2e-5, weight_decay=0)
    optimizer.add_param_group({"params": scales, "lr": 5e-4})
    wrapped, optimizer = accelerator.prepare(model.train(), optimizer)
    for batch in loader:
        accelerator.backward(wrapped(input_ids=batch, labels=batch).loss)
        optimizer.step()
        optimizer.zero_grad()

    model.save_pretrained(output, is_main_process=accelerator.is_main_process)
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:4])
