"""Takes every causal-LM and image-text-to-text architecture in the installed transformers through QAT."""
