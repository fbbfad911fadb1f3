"""Seeded pairs of layouts, and readers for the outside data."""

import json
import random
from functools import lru_cache
from math import prod
from pathlib import Path

import numpy as np
import pytest

from graphmill.plugins.reshard.layouts import Layout, Mesh

MESHES = [
    (2,),
    (3,),
    (4,),
    (8,),
    (6,),
    (2, 2),
    (2, 3),
    (3, 2),
    (4, 2),
    (2, 2, 2),
    (3, 4),
    (2, 1, 5),
]


def random_mesh(rng, meshes=MESHES):
    return Mesh(tuple(zip("xyzuvw", rng.choice(meshes), strict=False)))


def regrouped(rng, shape):
    """Another shape with the same number of elements."""
    sizes, rest = [1] * rng.randint(1, 3), prod(shape)
    for prime in (2, 3, 5, 7, 11):
        while rest % prime == 0:
            rest //= prime
            sizes[rng.randrange(len(sizes))] *= prime
    return tuple(sizes)


def random_layout(rng, mesh, shape, partial=(), even=True):
    splits = [() for _ in shape]
    for axis in rng.sample(list(mesh.sizes), len(mesh.sizes)):
        dim = rng.randrange(len(shape) + 1)
        if axis in partial or dim == len(shape):
            continue
        if not even or shape[dim] % mesh.count((*splits[dim], axis)) == 0:
            splits[dim] += (axis,)
    return Layout(mesh, shape, tuple(splits), tuple(partial))


def random_pairs(seed, count, meshes=MESHES):
    """With reshapes, uneven shards, sums, other arrangements and other device orders."""
    rng = random.Random(seed)
    for _ in range(count):
        mesh = other = random_mesh(rng, meshes)
        even = rng.random() < 0.7
        sizes = (2, 4, 6, 8, 12, 24) if even else (1, 2, 3, 5, 7, 8, 11, 12)
        shape = tuple(rng.choice(sizes) for _ in range(rng.choice([0, 1, 2, 2, 2, 2, 3, 3, 3])))
        partial = [axis for axis in mesh.sizes if rng.random() < 0.15]
        kept = [axis for axis in partial if rng.random() < 0.2]
        if not kept and rng.random() < 0.25:
            other = random_mesh(rng, [m for m in meshes if prod(m) == mesh.size])
            if rng.random() < 0.2:
                other = Mesh(other.axes, tuple(rng.sample(other.devices, other.size)))
        new_shape = regrouped(rng, shape) if rng.random() < 0.5 else shape
        yield (
            random_layout(rng, mesh, shape, partial, even),
            random_layout(rng, other, new_shape, kept, even),
        )


def xla_cases(path):
    for case in json.loads(path.read_text())["cases"]:
        mesh = Mesh(tuple(map(tuple, case["mesh"])))
        source, target = (
            Layout(mesh, tuple(case[f"{side}_shape"]), tuple(map(tuple, case[f"{side}_spec"])))
            for side in ("from", "to")
        )
        yield source, target, case


def outside_data(name):
    path = Path(__file__).parents[4] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not beside the checkout")
    return path


@lru_cache(maxsize=4096)
def holdings(layout):
    """By device: which addend it holds, and of which elements."""
    numbers = np.arange(layout.elements).reshape(layout.shape)
    return {
        device: (
            layout.mesh.index(device, layout.partial),
            numbers[layout.tile(device)].ravel().tolist(),
        )
        for device in layout.mesh.devices
    }
