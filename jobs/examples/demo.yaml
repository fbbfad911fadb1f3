# Published models from the Hugging Face Hub, made cheaper to serve. The lines of sentences.txt stand
# in for a service's requests. `make demo` runs:
#     graphmill run jobs/examples/demo.yaml
sources:
  - {path: hf://Xenova/all-MiniLM-L6-v2, include: model.onnx, into: minilm-fast}
  - {path: hf://Xenova/all-MiniLM-L6-v2, include: model.onnx, into: minilm-small}
  - {path: hf://rhasspy/piper-voices/en/en_US/ljspeech/medium, into: piper}
output: ../../demo-output
executor: ray

goal: latency
overrides:
  - {match: minilm-*/, inputs: sentences.txt, requests_per_day: 1000000}
  - {match: minilm-small/, goal: size}
  - {match: piper/, goal: exact, measure: true}  # it has no samples here, and needs none for this
