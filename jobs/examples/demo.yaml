# Published models from the Hugging Face hub through the whole chain, as `make demo` runs them:
#     graphmill run jobs/examples/demo.yaml
sources:
  - path: hf://Xenova/all-MiniLM-L6-v2
    include: [model.onnx, model_quantized.onnx]
    into: minilm
  - path: hf://rhasspy/piper-voices/en/en_US/ljspeech/medium
    into: piper
output: ../../demo-output
executor: ray

chain: [fold, patterns, layout, reshard, inplace]
options:
  layout: {devices: 2}

# The sizes to plan memory for. The models themselves stay dynamic.
overrides:
  - match: minilm/
    options: {inplace: {dims: {batch_size: 1, sequence_length: 128}}}
  - match: piper/
    options: {inplace: {dims: {batch_size: 1, phonemes: 64}}}
