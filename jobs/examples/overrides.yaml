# Limits for all, and other terms for some:
#     graphmill run jobs/examples/overrides.yaml --dry-run
sources:
  - path: hf://Xenova/all-MiniLM-L6-v2
    include: [model.onnx, model_quantized.onnx]
    exclude: README.md
output: ~/graphmill-examples/overrides

limits: {time: 10m, memory: 4GiB, scratch: 2GiB, attempts: 2}
on_failure: copy   # the output stays servable
fail_on: new       # a file that was bad last night does not fail tonight's run

overrides:
  - match: "*_quantized.onnx"
    priority: 10
    chain: [fold]
    dims: {batch_size: 1, sequence_length: 128}
