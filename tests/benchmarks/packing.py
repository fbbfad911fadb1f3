"""The packer on MiniMalloc's problems, on others that it was not tuned on, and at scale.

Usage: python -m tests.benchmarks.packing challenging FOLDER | others | large
"""

import sys
import time
from pathlib import Path

from graphmill.engine import Effort
from graphmill.plugins.inplace.packing.problem import placement_fault
from graphmill.plugins.inplace.packing.solve import pack
from graphmill.plugins.inplace.packing.table import read_buffers
from tests.plugins.inplace.packing.problems import network, scattered, steady, tiling


def measure(buffers, time_limit_s, capacity=None, seed=0):
    """CPU seconds, and how far the arena is above the capacity, or else above the bound."""
    start = time.process_time()
    effort = Effort.within(time_limit_s)
    packing = pack(buffers, effort, capacity, seed)
    seconds = time.process_time() - start
    assert placement_fault(buffers, packing.offsets, packing.arena_bytes) is None
    excess = max(packing.arena_bytes / (capacity or packing.lower_bound_bytes) - 1, 0)
    return seconds, f"{seconds:.1f} s +{excess:.1%}{' (clock)' * effort.timed_out}"


def challenging(folder):
    """Seeds that took no part in tuning."""
    for seed in (10, 11, 12):
        total = 0
        for path in sorted(Path(folder).glob("*.csv")):
            name, capacity, _ = path.name.split(".")
            seconds, text = measure(read_buffers(path)[0], 60, int(capacity), seed)
            total += seconds
            print(f"{name} {text}", end=" | ", flush=True)
        print(f"seed {seed}: {total:.1f} s")


def others():
    families = {
        "perfect tiling of 150": lambda seed: tiling(seed, 150),
        "perfect tiling of 300": lambda seed: tiling(seed, 300),
        "scattered, 400": lambda seed: scattered(seed, 400, 80),
        "network, 1000": lambda seed: network(seed, 1000),
        "steady, 300": lambda seed: steady(seed, 300, 50_000),
    }
    for name, make in families.items():
        print(name, *(measure(make(seed), 15)[1] for seed in range(3)), sep=" | ", flush=True)


def large():
    families = {
        "network": lambda: network(0, 50_000),
        "scattered, 100 live": lambda: scattered(0, 50_000, 200),
        "scattered, 2500 live": lambda: scattered(0, 50_000, 5000),
        "steady": lambda: steady(0, 50_000),
    }
    for name, make in families.items():
        print(name, measure(make(), 60)[1], sep=" | ", flush=True)


if __name__ == "__main__":
    {"challenging": challenging, "others": others, "large": large}[sys.argv[1]](*sys.argv[2:])
