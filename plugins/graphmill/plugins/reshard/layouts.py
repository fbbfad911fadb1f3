"""Meshes, layouts, and the tile that a layout gives each device."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod

MAX_DEVICES = 4096
MAX_ELEMENTS = 2**62
MAX_RANK = 32


class LayoutError(ValueError):
    """A mesh, a layout or a pair of layouts is invalid."""


@dataclass(frozen=True)
class Mesh:
    """Devices in a grid with named axes."""

    axes: tuple[tuple[str, int], ...]
    """Name and size, outermost first."""
    devices: tuple[int, ...] = ()
    """The device at each place of the grid, row-major; by default 0, 1, 2 and so on."""

    def __post_init__(self) -> None:
        if name := _repeated(name for name, _ in self.axes):
            raise LayoutError(f"the mesh names axis {name} twice")
        for name, size in self.axes:
            if size < 1:
                raise LayoutError(f"mesh axis {name} has size {size}; it needs at least 1")
        if self.size > MAX_DEVICES:
            raise LayoutError(f"the mesh has more than the limit of {MAX_DEVICES} devices")
        if not self.devices:
            object.__setattr__(self, "devices", tuple(range(self.size)))
        if not len(set(self.devices)) == len(self.devices) == self.size or min(self.devices) < 0:
            raise LayoutError(f"mesh {self} needs {self.size} different device numbers")

    @classmethod
    def parse(cls, text: str) -> Mesh:
        """Read `x=2,y=4`."""
        axes = []
        for part in text.split(","):
            if not (found := re.fullmatch(r"\s*([^\W\d_][\w.]*)\s*=\s*(-?\d{1,20})\s*", part)):
                raise LayoutError(f"cannot read {part.strip()!r} as a mesh axis; write x=2,y=4")
            axes.append((found[1], int(found[2])))
        return cls(tuple(axes))

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.axes)

    @cached_property
    def sizes(self) -> dict[str, int]:
        return dict(self.axes)

    @cached_property
    def size(self) -> int:
        return prod(size for _, size in self.axes)

    @cached_property
    def coordinates(self) -> dict[int, dict[str, int]]:
        """Each device's place along every axis."""
        places = product(*(range(size) for _, size in self.axes))
        return {
            device: dict(zip(self.sizes, place, strict=True))
            for device, place in zip(self.devices, places, strict=True)
        }

    def count(self, axes: Iterable[str]) -> int:
        """Return the product of these axes' sizes, which is the number of parts that they make."""
        return prod(self.sizes[axis] for axis in axes)

    def index(self, device: int, axes: Iterable[str]) -> int:
        """Return which of the parts that `axes` make belongs to this device."""
        index, place = 0, self.coordinates[device]
        for axis in axes:
            index = index * self.sizes[axis] + place[axis]
        return index

    def groups(self, axes: Sequence[str]) -> list[list[int]]:
        """The sets of devices that differ only along `axes`."""
        others = [axis for axis in self.sizes if axis not in axes]
        groups: dict[int, list[int]] = {}
        for device in self.devices:
            groups.setdefault(self.index(device, others), []).append(device)
        return list(groups.values())


@dataclass(frozen=True)
class Layout:
    """How a tensor is distributed over a mesh. It is replicated along the axes not mentioned."""

    mesh: Mesh
    shape: tuple[int, ...]
    splits: tuple[tuple[str, ...], ...]
    """For each dimension, the mesh axes that cut it into contiguous blocks, outermost first."""
    partial: tuple[str, ...] = ()
    """The axes along which the devices' tiles have yet to be summed."""

    def __post_init__(self) -> None:
        if len(self.splits) != len(self.shape):
            raise LayoutError(
                f"the shape has {len(self.shape)} dimensions but the layout describes "
                f"{len(self.splits)}; write _ for one that stays whole"
            )
        if min(self.shape, default=0) < 0:
            raise LayoutError(f"a dimension cannot have size {min(self.shape)}")
        if self.elements > MAX_ELEMENTS:
            raise LayoutError("the tensor has more than the limit of 2^62 elements")
        used = [*self.split_axes, *self.partial]
        for axis in used:
            if axis not in self.mesh.sizes:
                raise LayoutError(f"mesh {self.mesh} has no axis {axis!r}")
        if name := _repeated(used):
            raise LayoutError(f"axis {name} is used twice; it can cut one dimension or be summed")
        ordered = tuple(axis for axis in self.mesh.sizes if axis in self.partial)
        object.__setattr__(self, "partial", ordered)

    @classmethod
    def replicated(cls, mesh: Mesh, shape: Sequence[int]) -> Layout:
        return cls(mesh, tuple(shape), ((),) * len(shape))

    @classmethod
    def parse(cls, text: str, mesh: Mesh) -> Layout:
        """Read `96x64:x+y,_`, `96x64:x,_:sum=y`, or `96x64` for a copy on every device."""
        form = r"((?:\d{1,20}(?:[xX\u00d7]\d{1,20})*)?)(?::([^:=]*))?(?::sum=([^:=]+))?"
        packed = re.sub(r"\s*([-:,+=xX\u00d7])\s*", r"\1", text.strip())
        if not packed or not (found := re.fullmatch(form, packed)):
            raise LayoutError(f"cannot read {text!r}; write 96x64:x+y,_ or 96x64:x,_:sum=y")
        shape = tuple(map(int, re.findall(r"\d+", found[1])))
        if len(shape) > MAX_RANK:
            raise LayoutError(f"the tensor has more than the limit of {MAX_RANK} dimensions")
        entries = found[2].split(",") if found[2] else ["_"] * len(shape)
        splits = tuple(() if entry == "_" else tuple(entry.split("+")) for entry in entries)
        return cls(mesh, shape, splits, tuple(re.split("[+,]", found[3])) if found[3] else ())

    def __str__(self) -> str:
        splits = ",".join("+".join(axes) or "_" for axes in self.splits)
        summed = f":sum={'+'.join(self.partial)}" if self.partial else ""
        return f"{'x'.join(map(str, self.shape))}:{splits}{summed}"

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @cached_property
    def split_axes(self) -> tuple[str, ...]:
        return tuple(axis for axes in self.splits for axis in axes)

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """The number of blocks of each dimension."""
        return tuple(map(self.mesh.count, self.splits))

    @property
    def even(self) -> bool:
        return all(size % count == 0 for size, count in zip(self.shape, self.counts, strict=True))

    @property
    def largest_tile(self) -> int:
        """The number of elements in the largest tile."""
        return prod(-(-size // count) for size, count in zip(self.shape, self.counts, strict=True))

    def tile(self, device: int) -> tuple[slice, ...]:
        """The device's part of the tensor, as an index.

        Block i of k starts at ceil(i * size / k). So uneven blocks differ by one at most, and
        cutting by a further axis only subdivides them, which keeps slices and gathers local.
        """
        bounds = []
        for size, axes, count in zip(self.shape, self.splits, self.counts, strict=True):
            block = self.mesh.index(device, axes)
            bounds.append(slice(-(-block * size // count), -(-(block + 1) * size // count)))
        return tuple(bounds)

    def tile_shape(self, device: int) -> tuple[int, ...]:
        return tuple(bound.stop - bound.start for bound in self.tile(device))


def _repeated(names: Iterable[str]) -> str | None:
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None
