"""Our exports in mlx-lm, onnxruntime-genai and LibTorch, against each runtime's own quantizers."""
