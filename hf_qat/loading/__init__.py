"""The hooks into `from_pretrained`."""
