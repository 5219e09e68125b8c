"""`hf-qat train`: the steps of `recipes/int4.py`."""

from collections.abc import Sequence

from hf_qat.recipe import Job, parse_settings


def main(argv: Sequence[str]) -> None:
    with Job(parse_settings(argv)) as job:
        job.run()
