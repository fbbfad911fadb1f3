"""Offsets in one arena for buffers of known lifetimes. Knows nothing of ONNX."""
