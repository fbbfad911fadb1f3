"""Place buffers of known lifetimes in one arena. Nothing here depends on ONNX."""
