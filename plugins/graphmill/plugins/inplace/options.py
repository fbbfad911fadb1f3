"""The pass's options."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, field_validator

from graphmill.engine import Names, Options, Size

Operators = Annotated[Names, AfterValidator(lambda names: tuple(" ".join(names).split()))]
"""Names of operators, which spaces may separate too."""


class Inplace(Options):
    dims: dict[str, Annotated[int, Field(ge=0, lt=2**63)]] = Field(default_factory=dict)
    """Sizes to plan for, as `dims.NAME=SIZE`. The model stays dynamic. Names that a model lacks are
    ignored, so one list serves a fleet."""
    budget: Size | None = None
    """Bytes, or text such as `512KiB`. A larger arena fails the model, and the error names the
    tensors at the peak. A dimension without a size fails it too."""
    target: Literal["onnxruntime", "elementwise"] = "onnxruntime"
    """Whose kernels are safe in place: `onnxruntime` on a CPU, or `elementwise` for only those that
    map element to element."""
    allow: Operators = ()
    """More operators whose first output may overwrite their first input, as `Op` or `domain.Op`."""
    deny: Operators = ()
    """Operators that must neither work in place nor be views."""
    policy: Literal["last-use", "single-use"] = "last-use"
    """When an input may be overwritten: at its `last-use`, or by `single-use`, the rule of Samsung
    ONE's interpreter, where an operator's variable inputs and output have one use each."""
    overwrite_inputs: bool = False
    """Let the graph's inputs, which lie in the arena, be overwritten once they have been read."""
    alignment: int = Field(default=16, ge=1, le=2**20)
    """Offsets are multiples of this power of two, and of their element's size."""
    order: Literal["search", "keep", "rewrite"] = "search"
    """`search` plans for the best order found and leaves the file's alone, `keep` plans for the
    file's order, and `rewrite` also puts the file in the best order."""
    time_limit_s: float = Field(default=20, gt=0, le=1e6)
    """The longest that the planner may search. It stops as soon as it meets the lower bound."""
    cache: int | None = Field(default=None, ge=1, le=2**24)
    """Rewrite a decoder so that onnxruntime can update a cache of so many tokens in place."""
    genai: bool = False
    """With `cache`, also write a folder that onnxruntime-genai can serve."""
    run: bool = False
    """Run the model inside the arena, and fail it unless every tensor matches bit for bit."""

    @property
    def joins_chain(self) -> bool:
        return self.cache is not None

    @field_validator("alignment")
    @classmethod
    def _power_of_two(cls, alignment: int) -> int:
        if alignment.bit_count() != 1:
            raise ValueError("must be a power of two")
        return alignment
