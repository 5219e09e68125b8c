"""The values that quantized weights and activations can take. Nothing here imports transformers."""
