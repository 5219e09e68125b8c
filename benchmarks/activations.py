"""W8A8 with and without training: `python -m benchmarks.activations MODEL --train FILE --text FILE`."""

import argparse
import tempfile

import torch
from transformers import AutoTokenizer, PreTrainedModel, TrainingArguments

from hf_qat import QATConfig, QATTrainer, calibrate, load_packed
from hf_qat.calibration.calibrate import observe
from hf_qat.data.sequences import Sequences
from hf_qat.evaluation.measure import Measure
from hf_qat.evaluation.scoring import Reference
from hf_qat.grids.activations import DYNAMIC, STATIC
from hf_qat.integrations.transformers.load import load_float, load_trainable
from hf_qat.training.rates import distillation_rate


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.activations", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--train", required=True, help="a text to calibrate and train on")
    parser.add_argument("--text", required=True, help="another text, to score on")
    parser.add_argument("--sequences", type=int, default=8, help="to calibrate on; half as many more train")
    given = parser.parse_args()
    tokenizer, teacher = AutoTokenizer.from_pretrained(given.model), load_float(given.model)
    reference = Reference(teacher, Measure(tokenizer, [teacher]).read([given.text]))
    (text,) = Measure(tokenizer, [teacher], windows=given.sequences * 3 // 2).read([given.train])
    sequences = torch.stack([torch.from_numpy(each.ids).long() for each in text.all_sequences()])
    batches, calibrated = sequences[: given.sequences].split(2), None

    def kl(model: PreTrainedModel) -> float:
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            return reference.score(load_packed(folder, dtype=torch.float32))[0].kl

    for activations in (DYNAMIC, STATIC):
        model = load_trainable(given.model, QATConfig(bits=8, activations=activations))
        observe(model, batches)
        rounded = kl(model)
        if calibrated is None:
            calibrate(model, batches)
            calibrated = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        else:  # the weights are calibrated on float inputs, so both schemes get the same ones
            model.load_state_dict(calibrated, strict=False)
            observe(model, batches)
        model.get_input_embeddings().requires_grad_(False)
        with tempfile.TemporaryDirectory() as folder:
            settings = {"num_train_epochs": 1, "per_device_train_batch_size": 1, "save_strategy": "no"}
            arguments = TrainingArguments(
                folder, learning_rate=distillation_rate(model), use_cpu=True, **settings
            )
            QATTrainer(
                model, arguments, train_dataset=Sequences.full(sequences[given.sequences :]), teacher=teacher
            ).train()
        print(
            f"| {given.model.rpartition('/')[2]} | `{activations}` | {rounded:.4f} | {kl(model):.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
