"""What an operator can do about each cause of failure."""

REMEDIES = {
    "bad_model": "Export or copy the file again, with its external data, or exclude it.",
    "pass": "Leave the pass or rule out for this model with `skip`, or turn `strict` off.",
    "verification": "The result gave other answers and was not published. Leave the pass or rule "
    "out with `skip`, and report the fault to its plugin.",
    "unverified": "Give real `inputs` for this model, or turn `verify.required` off for it.",
    "timeout": "Raise `limits.time` for this model.",
    "memory": "Raise `limits.memory`, or run fewer `workers` on each node.",
    "scratch": "Raise `limits.scratch`.",
    "too_large": "Add a larger node, or ask for less with `limits.memory` or `threads`.",
    "crash": "Optimize this file alone, with `--skip` to find the pass at fault.",
    "worker_lost": "Look at the cluster's nodes. The next run tries again.",
    "disk_full": "Free space in the output and the workers' temporary folder. "
    "The next run tries again.",
    "io": "Check the storage and its credentials. The next run tries again.",
    "source_changed": "The file was being written. The next run tries again.",
    "config": "Give the workers the same plugins and files as the driver, or correct the job file.",
    "internal": "This is a fault in Graphmill; please report it with the message.",
}
