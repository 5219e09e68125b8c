"""Takes every causal-LM architecture in the installed transformers through QAT."""
