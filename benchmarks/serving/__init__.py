"""Checks `target="vllm"` against vLLM's own model code and weight loaders."""
