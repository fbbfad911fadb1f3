"""Find one mesh and one shape that describe two layouts, as MindSpore's reshape transfer does.

A shape is represented by its cuts, which are the products of its leading sizes. Two shapes have a
common refinement if, among all their cuts, each divides the next.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import mul

from graphmill.plugins.reshard.layouts import Layout, LayoutError, Mesh

Span = tuple[int, int, int]
"""A mesh axis that splits a dimension: the tensor's cut before it, the mesh's cut, and its size."""


def cuts_of(sizes: Iterable[int]) -> list[int]:
    return list(accumulate(sizes, mul, initial=1))


def is_chain(cuts: Iterable[int]) -> bool:
    return all(high % low == 0 for low, high in pairwise(sorted(cuts)))


def sizes_between(cuts: Iterable[int]) -> tuple[int, ...]:
    return tuple(high // low for low, high in pairwise(sorted(set(cuts))))


def check_fit(source: Layout, target: Layout) -> None:
    """Raise unless some transfer leads from `source` to `target`."""
    if source.mesh.size != target.mesh.size:
        raise LayoutError(
            f"the source is on {source.mesh.size} devices and the target on {target.mesh.size}; "
            "both meshes must have the same devices"
        )
    if set(source.mesh.devices) != set(target.mesh.devices):
        raise LayoutError("the source and the target are on different devices")
    if source.elements != target.elements:
        raise LayoutError(
            f"the source has {source.elements} elements and the target {target.elements}; "
            "a reshape keeps their number"
        )
    for axis in target.partial:
        if axis not in source.partial or source.mesh != target.mesh:
            raise LayoutError(
                f"the target is a partial sum over {axis} and the source is not, on that mesh; "
                "a transfer can keep or finish a sum but not start one"
            )


def unify(source: Layout, target: Layout) -> tuple[Layout, Layout] | None:
    """Express both layouts on one mesh and one shape. Returns None if that is impossible.

    Every device keeps its elements. No dimension of the result has more than one axis, unless there
    are uneven shards, whose dimensions cannot be refined.
    """
    check_fit(source, target)
    if source.mesh.devices != target.mesh.devices:
        return None
    if not (source.even and target.even and source.elements):
        source, target = on_one_mesh(*on_one_shape(source, target))
        agreed = source.shape == target.shape and source.mesh == target.mesh
        return (source, target) if agreed else None
    refined = _refine([source, target], (), ())
    return (refined[0], refined[1]) if refined else None


def refine(layout: Layout, shape: Sequence[int] = (), mesh: Sequence[int] = ()) -> Layout | None:
    """Express an even layout on a shape and a mesh at least as fine as these, if possible."""
    if shape and prod(shape) != layout.elements:
        raise LayoutError(f"shape {list(shape)} does not have the elements of {layout}")
    if mesh and prod(mesh) != layout.mesh.size:
        raise LayoutError(f"arrangement {list(mesh)} does not have the devices of {layout.mesh}")
    refined = _refine([layout], shape, mesh) if layout.even and layout.elements else None
    return refined[0] if refined else None


def reshaped(layout: Layout, shape: Sequence[int]) -> Layout | None:
    """Express a layout on `shape`, or else on its coarsest view that can hold the same tiles."""
    if layout.shape == tuple(shape):
        return layout
    if not layout.elements:
        return None
    dims = zip(cuts_of(layout.shape), layout.shape, layout.splits, layout.counts, strict=False)
    uneven = [(start, size, axes) for start, size, axes, count in dims if size % count]
    spans = list(_spans(layout))
    ends = {start * size for start, _, size in spans}
    cuts = {*cuts_of(shape), *(cut for start, size, _ in uneven for cut in (start, start * size))}
    cuts |= {start for start, _, _ in spans} - ends
    broken = any(start < cut < start * size for start, size, _ in uneven for cut in cuts)
    if broken or not is_chain(cuts | ends):
        return None
    mesh_cuts = set(cuts_of(layout.mesh.sizes.values()))
    for start, mesh_start, size in spans:
        mesh_cuts |= {mesh_start * cut // start for cut in cuts if start < cut < start * size}
    mesh = refine_mesh(layout.mesh, mesh_cuts)
    axis_at = _axis_starts(layout, mesh)
    view: list[tuple[int, tuple[str, ...]]] = []
    for low, high in pairwise([*sorted(cuts), 0]):
        here = [(n, parts_of(axes, layout.mesh, mesh)) for at, n, axes in uneven if at == low]
        ones = [dim for dim in here if dim[0] == 1]
        wanted = list(zip(cuts_of(shape), shape, strict=False)).count((low, 1))
        view += ones + [(1, ())] * (wanted - len(ones))
        if high:
            even = (high // low, tuple(axis_at[at] for at in sorted(axis_at) if low <= at < high))
            view.append(next((dim for dim in here if dim[0] > 1), even))
    sizes, splits = (tuple(dim[0] for dim in view), tuple(dim[1] for dim in view))
    return Layout(mesh, sizes, splits, parts_of(layout.partial, layout.mesh, mesh))


def on_one_shape(source: Layout, target: Layout) -> tuple[Layout, Layout]:
    """Express both layouts on a view of the target's shape, or return them unchanged."""
    finer = reshaped(source, target.shape)
    second = finer and reshaped(target, finer.shape)
    first = second and reshaped(source, second.shape)
    return (first, second) if first and second and first.shape == second.shape else (source, target)


def on_one_mesh(source: Layout, target: Layout) -> tuple[Layout, Layout]:
    """Express both layouts on a common refinement of their meshes, or return them unchanged."""
    cuts = {*cuts_of(source.mesh.sizes.values()), *cuts_of(target.mesh.sizes.values())}
    if source.mesh.devices != target.mesh.devices or not is_chain(cuts):
        return source, target
    mesh = refine_mesh(source.mesh, cuts)

    def moved(side: Layout) -> Layout:
        splits = tuple(parts_of(axes, side.mesh, mesh) for axes in side.splits)
        return Layout(mesh, side.shape, splits, parts_of(side.partial, side.mesh, mesh))

    return moved(source), moved(target)


def refine_mesh(mesh: Mesh, cuts: Iterable[int]) -> Mesh:
    """Split a mesh's axes further. The parts of x are x.0, x.1 and so on; axes of size 1 go."""
    axes, known = [], set(cuts)
    for name, (low, high) in zip(mesh.sizes, pairwise(cuts_of(mesh.sizes.values())), strict=True):
        sizes = sizes_between(cut for cut in known if low <= cut <= high)
        for part, size in enumerate(sizes):
            label = f"{name}.{part}" if len(sizes) > 1 else name
            while label != name and label in mesh.sizes:
                label += "_"
            axes.append((label, size))
    return Mesh(tuple(axes), mesh.devices)


def parts_of(axes: Iterable[str], mesh: Mesh, finer: Mesh) -> tuple[str, ...]:
    """The axes of `finer` that make up these axes of `mesh`."""
    bounds = dict(zip(mesh.sizes, pairwise(cuts_of(mesh.sizes.values())), strict=True))
    starts = list(zip(finer.sizes, cuts_of(finer.sizes.values()), strict=False))
    return tuple(
        part for axis in axes for part, cut in starts if bounds[axis][0] <= cut < bounds[axis][1]
    )


def _refine(
    layouts: Sequence[Layout], shape: Sequence[int], arrangement: Sequence[int]
) -> list[Layout] | None:
    spans = [span for layout in layouts for span in _spans(layout)]
    tensor_cuts = {*cuts_of(shape), *(start for start, _, _ in spans)}
    mesh_cuts = set(cuts_of(arrangement))
    for layout in layouts:
        tensor_cuts.update(cuts_of(layout.shape))
        mesh_cuts.update(cuts_of(layout.mesh.sizes.values()))
    known = 0
    while known < (known := len(tensor_cuts) + len(mesh_cuts)):
        if not (is_chain(tensor_cuts) and is_chain(mesh_cuts)):
            return None
        for start, mesh_start, size in spans:
            inside = [cut // start for cut in tensor_cuts if start < cut < start * size]
            if not is_chain([*tensor_cuts, start * size]):
                return None
            mesh_cuts.update(mesh_start * part for part in inside)
            tensor_cuts.update(
                start * cut // mesh_start
                for cut in mesh_cuts
                if mesh_start < cut < mesh_start * size
            )
    mesh = refine_mesh(layouts[0].mesh, mesh_cuts)
    return [_recut(layout, mesh, sorted(tensor_cuts)) for layout in layouts]


def _even_dimensions(layout: Layout) -> Iterator[tuple[int, tuple[str, ...]]]:
    """List the evenly split dimensions, each with the cut before it and its axes."""
    dims = zip(cuts_of(layout.shape), layout.shape, layout.splits, layout.counts, strict=False)
    return ((start, axes) for start, size, axes, count in dims if size % count == 0)


def _spans(layout: Layout) -> Iterator[Span]:
    sizes = layout.mesh.sizes
    mesh_starts = dict(zip(sizes, cuts_of(sizes.values()), strict=False))
    for start, axes in _even_dimensions(layout):
        for axis in axes:
            if sizes[axis] > 1:
                yield start, mesh_starts[axis], sizes[axis]
            start *= sizes[axis]


def _axis_starts(layout: Layout, finer: Mesh) -> dict[int, str]:
    """Find, for each cut of the tensor, the axis of the finer mesh that splits it there."""
    axis_at = {}
    for start, axes in _even_dimensions(layout):
        for part in parts_of(axes, layout.mesh, finer):
            axis_at[start] = part
            start *= finer.sizes[part]
    return axis_at


def _recut(layout: Layout, mesh: Mesh, cuts: Sequence[int]) -> Layout:
    axis_at = _axis_starts(layout, mesh)
    splits = tuple((axis_at[cut],) if cut in axis_at else () for cut in cuts[:-1])
    return Layout(mesh, sizes_between(cuts), splits, parts_of(layout.partial, layout.mesh, mesh))
