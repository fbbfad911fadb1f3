"""`plan.json`, which tells a runtime how the stages fit together, and how to split the inputs."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from graphmill.engine import Array, ConfigError, ModelError
from graphmill.plugins.layout.placement import WHOLE, Cut, Dims, Placement
from graphmill.plugins.reshard.layouts import Mesh

VERSION = 1
FILE_NAME = "plan.json"


def stage_file(rank: int, stage: int | None) -> str:
    """Return a stage's path. Stage None runs once, and gives the weights that others share."""
    return f"rank{rank}/{'shared' if stage is None else f'stage{stage}'}.onnx"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Input(_Record):
    dtype: str | None
    """numpy's name for the type, if the input is a numeric tensor."""
    shape: list[int | str | None] | None
    optional: bool = False
    """Whether it has a default, which is among the shared weights."""
    tiles: dict[str, Placement]


class Output(_Record):
    tile: str
    placement: Placement = WHOLE


class Extent(_Record):
    """A stage's int64[1] input: a dynamic dimension's size, or a rank's share along `axis`."""

    cut: Cut
    axis: str | None = None


class StageStep(_Record):
    stage: int
    inputs: list[str]
    outputs: list[str]
    frees: list[str] = []


class MoveStep(_Record):
    collectives: list[str]
    """The collectives at the planned sizes. `received_bytes` is at those too, by rank."""
    received_bytes: list[int]
    input: str
    output: str
    source: Placement = WHOLE
    target: Placement = WHOLE
    frees: list[str] = []

    @property
    def tensor(self) -> str:
        """The model's name for what moves. A tile's name is that with a suffix such as `@1`."""
        return self.output if self.target == WHOLE else re.sub(r"@+\d+$", "", self.output)


class Manifest(_Record):
    version: Literal[1]
    mesh: str
    objective: str
    gap: float
    dims: dict[str, int]
    weight_bytes: list[int]
    """The bytes of weights in each rank's files."""
    peak_bytes: int
    traffic_bytes: int
    predicted_s: float | None = None
    """The time of one run at `dims`, by the cost model. Older plans lack it."""
    inputs: dict[str, Input]
    outputs: dict[str, Output]
    shared: list[str]
    extents: dict[str, Extent]
    steps: list[StageStep | MoveStep]

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / FILE_NAME
        try:
            data = json.loads(path.read_bytes())
            if (version := data["version"]) != VERSION:
                raise ModelError(f"{path} has version {version}; this Graphmill reads {VERSION}")
            manifest = cls.model_validate(data)
            Mesh.parse(manifest.mesh)
        except OSError as error:
            hint = "name the NAME.sharded folder that the layout and reshard passes wrote"
            raise ConfigError(f"cannot read {path}: {error.strerror}; {hint}") from None
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise ModelError(f"{path} is damaged: {where}: {first['msg']}") from None
        except (ValueError, LookupError, TypeError) as error:
            raise ModelError(f"{path} is damaged: {error}") from None
        return manifest

    @cached_property
    def grid(self) -> Mesh:
        return Mesh.parse(self.mesh)

    @property
    def stages(self) -> list[int | None]:
        numbers = [step.stage for step in self.steps if isinstance(step, StageStep)]
        return [None, *numbers] if self.shared else [*numbers]

    @cached_property
    def _cut_symbols(self) -> set[str]:
        placements = [p for port in self.inputs.values() for p in port.tiles.values()]
        placements += [port.placement for port in self.outputs.values()]
        placements += [
            p for s in self.steps if isinstance(s, MoveStep) for p in (s.source, s.target)
        ]
        cuts = [split.cut for placement in placements for split in placement.splits]
        cuts += [extent.cut for extent in self.extents.values()]
        return {name for cut in cuts for name in cut.whole.symbols}

    def scatter(self, feeds: Mapping[str, Any]) -> tuple[Dims, list[dict[str, Array]]]:
        """Check the inputs. Returns the sizes of the named dimensions, and each rank's tiles."""
        if unknown := [name for name in feeds if name not in self.inputs]:
            raise ConfigError(
                f"there is no input {unknown[0]!r}; there are {', '.join(self.inputs)}"
            )
        dims: dict[str, int] = {}
        for name, port in self.inputs.items():
            if name in feeds:
                self._check(name, port, feeds[name], dims)
            elif not port.optional:
                raise ConfigError(f"input {name!r} is missing")
        ports = [(feeds[name], port) for name, port in self.inputs.items() if name in feeds]
        return dims, [
            {
                tile: placement.tile(self.grid, array, dims, rank)
                for array, port in ports
                for tile, placement in port.tiles.items()
            }
            for rank in self.grid.devices
        ]

    def returned_by(self, rank: int) -> list[str]:
        """List the output tiles that this rank returns. Of several copies, the first is used."""
        place = self.grid.coordinates[rank]
        return [
            port.tile
            for port in self.outputs.values()
            if {axis for axis in place if place[axis]} <= {s.axis for s in port.placement.splits}
        ]

    def gather(self, results: Sequence[Mapping[str, Array]], dims: Dims) -> dict[str, Array]:
        """Assemble the model's outputs from the tiles that the ranks returned."""
        outputs = {}
        for name, port in self.outputs.items():
            outputs[name] = first = results[0][port.tile]
            if port.placement.splits:
                shape = port.placement.whole_shape(first.shape, dims)
                outputs[name] = whole = np.empty(shape, first.dtype)
                for rank, tiles in enumerate(results):
                    if port.tile in tiles:
                        region = port.placement.region(self.grid, shape, dims, rank)
                        part = whole.reshape(region.view)[region.box]
                        part[...] = tiles[port.tile].reshape(part.shape)
        return outputs

    def _check(self, name: str, port: Input, array: Any, dims: dict[str, int]) -> None:
        found = array.dtype.name if isinstance(array, np.ndarray) else type(array).__name__
        if port.dtype and found != port.dtype:
            raise ConfigError(f"input {name!r} must be an array of {port.dtype}, not {found}")
        if port.shape is None:
            return
        shape = list(np.shape(array))
        fixed = (a == b for a, b in zip(port.shape, shape, strict=False) if isinstance(a, int))
        if len(shape) != len(port.shape) or not all(fixed):
            raise ConfigError(f"input {name!r} must have shape {port.shape}, not {shape}")
        for dim, size in zip(port.shape, shape, strict=True):
            if (
                isinstance(dim, str)
                and dims.setdefault(dim, size) != size
                and dim in self._cut_symbols
            ):
                raise ConfigError(f"input {name!r} has {dim}={size}, but another has {dims[dim]}")
