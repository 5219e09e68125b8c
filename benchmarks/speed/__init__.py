"""Speed and memory, as ratios measured side by side. Run `make bench`."""
