"""The share of training time that the monitor takes when every step is logged."""

import tempfile
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainingArguments

from benchmarks.speed.measuring import DEVICE, Figure, seconds_each
from hf_qat import QATConfig
from hf_qat.kernels.device import fastest_dtype
from hf_qat.training.monitor import Monitor, MonitorCallback

_MODEL = "HuggingFaceTB/SmolLM2-135M"
# Small steps make the monitor's share as large as it gets.
_STEPS, _TOKENS = (40, 128) if DEVICE.type == "cpu" else (400, 512)


def monitor_figures() -> Iterator[Figure]:
    model = AutoModelForCausalLM.from_pretrained(_MODEL, quantization_config=QATConfig())
    rows = torch.randint(
        model.config.vocab_size, (_STEPS, _TOKENS), generator=torch.Generator().manual_seed(0)
    )
    data, callback = [{"input_ids": row, "labels": row} for row in rows], MonitorCallback()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=1,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=DEVICE.type == "cpu",
            bf16=fastest_dtype(DEVICE) == torch.bfloat16,
        )
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=[callback])
        trainer.remove_callback(PrinterCallback)
        seconds = trainer.train().metrics["train_runtime"]
    readings = sum("qat/snr_db" in entry for entry in trainer.state.log_history)
    yield Figure(
        f"Monitor, share of {_STEPS} logged steps of {_TOKENS} tokens on SmolLM2-135M",
        f"{callback.seconds / seconds:.2%} of {seconds:.0f} s, in {readings} readings",
    )
    reading = seconds_each({"reading": Monitor(model).measure}, rounds=5)["reading"]
    yield Figure("Monitor, one reading", f"{1000 * reading:.0f} ms")


if __name__ == "__main__":
    print(*(f"{measure}: {value}" for measure, value in monitor_figures()), sep="\n")
