"""Quantization-aware training: the Trainer callback, `QATTrainer`, the loss and the parallel loop."""
