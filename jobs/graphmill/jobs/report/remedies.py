"""What an operator can do about each cause of failure."""

from graphmill.engine.result import Cause

REMEDIES: dict[str, str] = {
    Cause.BAD_MODEL: "Export or copy the file again, with its external data, or exclude it.",
    Cause.PASS: "Leave the pass or rule out for this model with `skip`, or turn `strict` off.",
    Cause.VERIFICATION: "The result gave other answers and was not published. Leave the pass or "
    "rule out with `skip`, and tell its author.",
    Cause.UNVERIFIED: "Give this model real samples, or unset any `verify.required` for it.",
    Cause.TIMEOUT: "Raise `limits.time` for this model.",
    Cause.MEMORY: "Raise `limits.memory`, or run fewer `workers` on each node.",
    Cause.SCRATCH: "Raise `limits.scratch`.",
    Cause.TOO_LARGE: "Add a larger node, or ask for less with `limits.memory` or `threads`.",
    Cause.CRASH: "Optimize this file alone, with `--skip` to find the pass at fault.",
    Cause.WORKER_LOST: "Look at the cluster's nodes. The next run tries again.",
    Cause.DISK_FULL: "Free space in the output and the workers' temporary folder. "
    "The next run tries again.",
    Cause.IO: "Check the storage and its credentials. The next run tries again.",
    Cause.SOURCE_CHANGED: "The file was being written. The next run tries again.",
    Cause.FOREIGN_OUTPUT: "Move that file away, or run once with `--adopt` to replace it.",
    Cause.HELD_BACK: "Repair, exclude or unpin the model that shares its companions. The result is "
    "kept, and goes out with that model.",
    Cause.CONFIG: "Correct the job file or the server's configuration, or give the workers the "
    "same plugins and files as the driver.",
    Cause.INTERNAL: "This is a fault in Graphmill; please report it with the message.",
}
