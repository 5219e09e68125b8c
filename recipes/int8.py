"""INT8 quantization-aware training: the steps of `int4.py`, with a scale for each output channel.

    accelerate launch recipes/int8.py --model_name_or_path baseline --output_dir int8 [--activations int8]

Its output is an input for `int4.py`, which then distils from the same float model.
"""

from hf_qat.recipe import Job, as_command, parse_settings


def main() -> None:
    with Job(parse_settings(bits=8), "recipes/int8.py") as job:
        job.run()


if __name__ == "__main__":
    with as_command():
        main()
