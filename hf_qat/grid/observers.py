from hf_qat.grids.observers import BINS, OBSERVERS, histogram_of, next_range  # noqa: F401
