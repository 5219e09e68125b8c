"""Pure tensor functions that define the integer grid. Nothing here imports transformers."""
