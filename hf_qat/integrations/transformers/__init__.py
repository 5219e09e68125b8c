"""Loading, saving and `Trainer` support for quantized transformers models."""
