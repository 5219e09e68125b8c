"""Our quality against the peers, on the same tokens. Run `python -m benchmarks.quality --help`."""
