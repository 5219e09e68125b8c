"""`hf-qat train`: the steps of `recipes/int4.py`."""

from collections.abc import Sequence

from hf_qat.recipe import Job, parse_settings


def main(argv: Sequence[str]) -> None:
    job = Job(parse_settings(argv))
    training_rows, held_out_rows = job.prepare_data()
    model = job.load_model()
    job.calibrate(model, training_rows)
    job.train(model, training_rows, held_out_rows)
    job.finish()
