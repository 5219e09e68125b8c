"""The float baseline: a plain fine-tune, which the quantized phases then take as input and teacher.

accelerate launch recipes/baseline.py --model_name_or_path M --train_file F --output_dir baseline
"""

from hf_qat.recipe import BaselineJob, as_command, parse_settings


def main() -> None:
    with BaselineJob(parse_settings(objective="finetune")) as job:
        # A stock Trainer fine-tunes the model. It is kept if it beats the untouched one on held-out data.
        job.run()


if __name__ == "__main__":
    with as_command():
        main()
