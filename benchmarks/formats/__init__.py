"""Our GGUF and FP4 files against each format's peers. Run `python -m benchmarks.formats --help`."""
