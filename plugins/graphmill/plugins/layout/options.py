"""The pass's options."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, field_validator, model_validator

from graphmill.engine import Names, Options, parse_size

MAX_RANKS = 256
MAX_AXES = 3
MAX_TIME_AXES = 2
Rate = Annotated[float, Field(ge=1e3, allow_inf_nan=False)]


def _pairs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [item.rpartition("=") for item in TypeAdapter(Names).validate_python(value)]
    if not all(name for name, _, _ in pairs):
        raise ValueError("write NAME=AXIS, such as batch=x")
    return {name.strip(): axis.strip() for name, _, axis in pairs}


class DeviceFigures(Options):
    """The speeds of a device, which `graphmill measure-ranks` measures."""

    flops: Rate = 5e10
    """Floating-point operations that one device does in a second."""
    integer_ops: Rate | None = None
    """Operations a second in products of 8-bit integers; by default `flops`."""
    memory_bandwidth: Rate = 1e10
    """Bytes a second between a device and its memory."""
    link_bandwidth: Rate = 1e9
    """Bytes a second that one device can receive from the others."""
    link_latency_s: float = Field(default=1e-4, ge=0, le=10)
    """The time that one round of messages takes, however small."""


class LayoutOptions(DeviceFigures):
    mesh: str | None = None
    """The devices as a grid, such as `x=2,y=2`: up to 256 on 3 axes, or on 2 for least time."""
    devices: int | None = Field(default=None, ge=1, le=MAX_RANKS)
    """Search the meshes of this many devices instead. Their axes are `x`, `y` and `z`. With device
    figures and no pin, it also tries each count that divides this one."""
    max_axes: int = Field(default=2, ge=1, le=MAX_AXES)
    """The most axes that a searched mesh may have."""
    budget: str | None = None
    """The most weights and live tensors on one device: bytes, `64MiB`, or a share of the model's
    weights, `55%`."""
    objective: Literal["memory", "time"] | None = None
    """What to minimize: by default `time` with a budget or device figures, and else `memory`."""
    dims: dict[str, Annotated[int, Field(ge=0, le=2**24)]] = Field(default_factory=dict)
    """Sizes to plan for, as `dims.NAME=SIZE`; by default 1 for an input's first dimension, and else
    128. The model stays dynamic."""
    pin: Annotated[dict[str, str], BeforeValidator(_pairs)] = Field(default_factory=dict)
    """Dimensions that must be split, each with its mesh axis: `batch=x,fc1.weight:0=y`."""
    forbid: Names = ()
    """Dimensions that must stay whole: `sequence,embedding.*:0`."""
    time_limit_s: float = Field(default=24, gt=0, le=1e6)
    """When the solver stops at the latest. It is given work for about a third of this."""

    @field_validator("mesh", mode="before")
    @classmethod
    def _read_mesh(cls, value: Any) -> str | None:
        from graphmill.plugins.reshard.layouts import Mesh

        if isinstance(value, dict):
            value = ",".join(f"{axis}={size}" for axis, size in value.items())
        if value is None:
            return None
        mesh = Mesh.parse(str(value))
        if mesh.size > MAX_RANKS or len(mesh.axes) > MAX_AXES:
            raise ValueError(f"a mesh may have {MAX_RANKS} devices on {MAX_AXES} axes at most")
        return str(mesh)

    @field_validator("budget", mode="before")
    @classmethod
    def _read_budget(cls, value: Any) -> str | None:
        try:
            if value is None or _budget_bytes(str(value), 10**9) > 0:
                return value and str(value)
        except (ValueError, OverflowError):
            pass
        raise ValueError("give a size above zero, such as 64MiB, or a share of the weights: 55%")

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if (self.mesh is None) == (self.devices is None):
            raise ValueError("give either layout.mesh, such as x=2,y=2, or layout.devices")
        axes = [part.partition("=")[0] for part in (self.mesh or "x,y,z").split(",")]
        for name, axis in self.pin.items():
            if axis not in axes:
                raise ValueError(f"{name} is pinned to {axis!r}; the axes are {', '.join(axes)}")
        if self.goal == "time" and (len(axes) if self.mesh else self.max_axes) > MAX_TIME_AXES:
            raise ValueError(f"least time takes {MAX_TIME_AXES} mesh axes at most; merge two")
        return self

    @property
    def goal(self) -> str:
        return self.objective or ("time" if self.budget or self.has_figures else "memory")

    @property
    def has_figures(self) -> bool:
        """Whether the user has stated any of the devices' speeds."""
        figures = DeviceFigures.model_fields
        return any(getattr(self, name) != field.default for name, field in figures.items())

    def budget_bytes(self, weight_bytes: int) -> int | None:
        return None if self.budget is None else _budget_bytes(self.budget, weight_bytes)


def _budget_bytes(text: str, weight_bytes: int) -> int:
    if (text := text.strip()).endswith("%"):
        return round(float(text[:-1]) * weight_bytes / 100)
    return parse_size(text)
