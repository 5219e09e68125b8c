"""The Trainer callback, the distilling Trainer and their losses."""
