# Published models, straight from the Hugging Face hub:
#     graphmill run jobs/examples/hub.yaml
sources:
  - path: hf://Xenova/all-MiniLM-L6-v2
    include: [model.onnx, model_quantized.onnx]
    into: minilm
  - path: hf://rhasspy/piper-voices/en/en_US/ljspeech/medium
    into: piper
output: ~/graphmill-examples/hub
