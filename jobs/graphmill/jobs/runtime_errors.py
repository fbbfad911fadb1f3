"""onnxruntime's commonest error messages, in plain words."""

import re

_PLAIN = {
    r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message:":
        r"its \1 node \2 fails:",
    r"(?:Fatal error: )?(\S+)\(-?\d+\) is not a registered function/op":
        r"the operator \1 is unknown to onnxruntime; name its library with --custom-ops",
    r"No Op registered for (\S+) with domain_version of (\d+)":
        r"opset \2 has no operator \1",
    r"Could not find an implementation for (\w+)\((\d+)\) node with name '[^']*'":
        r"onnxruntime has no CPU kernel for \1 (version \2) with these types",
    r"Unsupported model IR version: (\d+), max supported IR version: (\d+)":
        r"the file has IR version \1, and this onnxruntime reads up to \2; upgrade onnxruntime",
    r"ONNX Runtime only \*guarantees\* support .*? Opset (\d+) is under development.*":
        r"opset \1 is newer than this onnxruntime supports; upgrade onnxruntime",
    r"indices element out of data bounds, idx=(-?\d+) must be within the inclusive range (\S+)":
        r"the index \1 is outside the table's range \2",
    r"(?:axis == 1 .*? was false\. )?Attempting to broadcast an axis by a dimension other than 1\. "
    r"(\d+) by (\d+)":
        r"its inputs have the sizes \1 and \2, which must be equal",
    r"(?:input_shape_size == .*? was false\. )?The input tensor cannot be reshaped to the "
    r"requested shape\. Input shape:\{(.*?)\}, requested shape:\{(.*?)\}":
        r"a tensor of shape [\1] cannot take the shape [\2]",
    r"MatMul dimension mismatch.*":
        r"the inner sizes of the two matrices differ",
}  # fmt: skip


def in_plain_words(message: str) -> str:
    """Reword the parts of `message` that are known errors of onnxruntime, and keep the rest."""
    for pattern, plain in _PLAIN.items():
        message = re.sub(pattern, plain, message)
    return message.replace("node  fails", "node fails")
