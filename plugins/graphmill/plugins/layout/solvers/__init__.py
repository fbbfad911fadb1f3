"""The two integer programs. They work on numbers and names, and do not depend on ONNX."""
