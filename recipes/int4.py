"""INT4 quantization-aware training of a causal language model, step by step.

    accelerate launch recipes/int4.py --model_name_or_path HuggingFaceTB/SmolLM2-135M --output_dir out

Settings come from flags and from `--config recipes/configs/NAME.yaml`; `--help` lists them.
A model that hf_qat saved keeps its scheme, but an INT8 one becomes INT4.

The method is three calls: `from_pretrained`, `calibrate` and `trainer.train`. Around them, the `Job` does the
bookkeeping. After each it saves the model and scores it on held-out text, and it ships the best of the three.
It also keeps its progress on disk, so the same command resumes a run that was stopped.
"""

from typing import Any

from transformers import PreTrainedModel

from hf_qat import QATConfig, calibrate
from hf_qat.recipe import Job, as_command, parse_settings, trainer_class


def load(
    model_class: Any, path: str | None, quantization_config: QATConfig | None = None, **options: Any
) -> Any:
    """The stock call. Its `QATConfig` comes from flags such as --bits and --group_size.

    The job adds `options` that pin the revision and save memory. It calls this a second time if --max_size
    changes some layers' bits. A model that hf_qat saved carries its `QATConfig` in `options["config"]`.
    """
    return model_class.from_pretrained(path, quantization_config=quantization_config, **options)


def quantize(job: Job) -> None:
    # 1. The float model reads your text, or writes its own. Its hidden states are cached on disk, so it has
    # left memory before the quantized model arrives.
    training_data, held_out = job.prepare_data()

    # 2. The linear layers now keep a float weight, and round it to the nearest level in each forward pass.
    model: PreTrainedModel = job.load_model(load)

    # 3. Block by block: channel scaling, GPTQ and coordinate descent choose the scales and codes that best
    # reproduce the float model. The options give the token budget, and a folder for the finished blocks.
    if job.begin_calibration(model):
        with job.calibrating(model, training_data) as (batches, options):
            calibrate(model, batches, **options)

    # 4. End to end: gradients pass straight through the rounding, to the weights and their scales. The loss
    # is KL from the float model or, with --objective finetune, cross-entropy on your data. At a CPU's
    # default budget this would gain nothing, so it takes --num_train_epochs 1 or a larger --train_tokens.
    if job.begin_training(model):
        Trainer = trainer_class(job.layout)  # a transformers Trainer, or our loop for FSDP and pipelines
        trainer = Trainer(
            model,
            job.arguments,  # TrainingArguments: your flags, over defaults that fit the device
            train_dataset=training_data,
            eval_dataset=held_out,
            teacher_head=job.teacher_head(),
            distill_weight=job.settings.options.distill_weight,
            callbacks=[job.quantizer_plugin()],  # gives the scales their own rate; add your callbacks here
        )
        # The job writes a checkpoint every few minutes, and goes back to one if the loss diverges.
        with job.supervising(trainer) as checkpoint:
            trainer.train(resume_from_checkpoint=checkpoint)


def main() -> None:
    # Flags, model, data and output folder are checked here, before any weight is read.
    with Job(parse_settings(most_bits=4), "recipes/int4.py") as job:
        if not job.is_finished:
            quantize(job)

        # 5. Packed weights, tokenizer, card and report go to --output_dir, and with --push_to_hub to the Hub.
        job.finish()


if __name__ == "__main__":
    with as_command():
        main()
