"""Chooses scales and codes from sample data, before any training step."""
