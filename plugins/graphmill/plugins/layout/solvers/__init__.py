"""The two integer programs. They know numbers and names, and nothing of ONNX."""
