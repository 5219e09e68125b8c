"""The float baseline: a plain fine-tune, which the quantized phases then take as input and teacher.

accelerate launch recipes/baseline.py --model_name_or_path M --train_file F --output_dir baseline
"""

from hf_qat.recipe import BaselineJob, as_command, parse_settings


def main() -> None:
    with BaselineJob(parse_settings(objective="finetune")) as job:
        if not job.is_finished:
            # Whole documents are held out, and the untouched model is scored on them.
            training_rows, held_out_rows = job.prepare_data()
            model = job.load_model()

            # A stock Trainer, in fp32 or mixed precision.
            job.train(model, training_rows, held_out_rows)

        # The better of the two models goes to --output_dir, with its card and report.
        job.finish()


if __name__ == "__main__":
    with as_command():
        main()
