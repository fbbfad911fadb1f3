"""Running models in onnxruntime: sessions, sample inputs, inner values and timing."""
