"""Carries a saved model's codes and scales into other runtimes' formats. Nothing is quantized again."""
