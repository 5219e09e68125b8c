"""Post-training quantization, from which training starts: scales and codes chosen from sample data."""
