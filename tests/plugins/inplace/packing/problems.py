"""Seeded packing problems, for tests and benchmarks."""

import random

from graphmill.plugins.inplace.packing.problem import Buffer


def tiling(seed, count, capacity=1024, steps=1024):
    """Rectangles that fill the arena exactly, so a perfect placement exists and is hard to find."""
    rng = random.Random(seed)
    tiles = [(0, steps, 0, capacity)]
    while len(tiles) < count:
        index = rng.choices(range(len(tiles)), [(t[1] - t[0]) * (t[3] - t[2]) for t in tiles])[0]
        left, right, low, high = tiles[index]
        if min(right - left, high - low) < 3:
            continue
        # A pinwheel, which no straight cut divides.
        a, b = sorted(rng.sample(range(left + 1, right), 2))
        c, d = sorted(rng.sample(range(low + 1, high), 2))
        tiles[index] = (a, b, c, d)
        tiles += [(left, b, low, c), (b, right, low, d), (a, right, d, high), (left, a, c, high)]
    rng.shuffle(tiles)
    return [Buffer(str(i), t[0], t[1], t[3] - t[2]) for i, t in enumerate(tiles)]


def scattered(seed, count, longest):
    """Uniform starts, lifetimes and sizes."""
    rng = random.Random(seed)
    starts = [rng.randrange(count) for _ in range(count)]
    return [
        Buffer(str(i), start, start + rng.randint(1, longest), rng.randint(1, 4096))
        for i, start in enumerate(starts)
    ]


def network(seed, count):
    """One buffer a step, most short-lived, with sizes over four orders of magnitude."""
    rng = random.Random(seed)
    return [
        Buffer(
            str(i), i, i + 1 + min(int(rng.paretovariate(0.9)), 5000), int(2 ** rng.uniform(6, 20))
        )
        for i in range(count)
    ]


def steady(seed, count, capacity=200_000):
    """A heap that frees at random only when it is full, so that every moment is near the peak."""
    rng = random.Random(seed)
    live, buffers, load = [], [], 0
    for step in range(count):
        size = rng.randint(1, 4096)
        while load + size > capacity:
            born, freed = live.pop(rng.randrange(len(live)))
            buffers.append(Buffer(str(born), born, step, freed))
            load -= freed
        live.append((step, size))
        load += size
    return buffers + [Buffer(str(born), born, count, size) for born, size in live]
