"""Measures the exports against llama.cpp and a GPTQ reader."""
