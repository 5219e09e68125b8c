"""The folders that onnxruntime-genai loads."""
