"""INT4 quantization-aware training of a causal language model.

    accelerate launch recipes/int4.py --model_name_or_path HuggingFaceTB/SmolLM2-135M --output_dir out

Settings come from flags and from `--config recipes/configs/NAME.yaml`; `--help` lists them.
Each stage is saved and scored on held-out text, and the best one is kept. The same command resumes a run.
A model that hf_qat saved keeps its scheme, but an INT8 one becomes INT4.
"""

from hf_qat.recipe import Job, as_command, parse_settings


def main() -> None:
    # Flags, model, data and output folder are checked here, before any weight is read.
    with Job(parse_settings(most_bits=4), "recipes/int4.py") as job:
        if not job.is_finished:
            # The float model reads your text, or writes its own. Its outputs are cached on disk.
            training_rows, held_out_rows = job.prepare_data()

            # from_pretrained(..., quantization_config=QATConfig(...)), which starts as round-to-nearest.
            model = job.load_model()

            # Block by block, choose the scales and codes that best reproduce the float model.
            job.calibrate(model, training_rows)

            # End to end, towards the float model's outputs or, when fine-tuning, your text.
            job.train(model, training_rows, held_out_rows)

        # Packed weights, tokenizer, card and report go to --output_dir, and to the Hub with --push_to_hub.
        job.finish()


if __name__ == "__main__":
    with as_command():
        main()
