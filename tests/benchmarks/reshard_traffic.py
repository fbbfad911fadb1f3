"""The reshard planner's traffic and speed: python -m tests.benchmarks.reshard_traffic CASES.json

CASES.json has reshardings with XLA's measured traffic. Our traffic is the simulator's count.
"""

import random
import sys
from pathlib import Path
from statistics import median
from time import process_time

from graphmill.plugins.reshard.layouts import LayoutError
from graphmill.plugins.reshard.planner import plan_transfer
from graphmill.plugins.reshard.simulate import check
from tests.plugins.reshard.pairs import random_layout, random_mesh, regrouped, xla_cases


def measure(title, pairs, collectives_only):
    plans, seconds = [], []
    for source, target in pairs:
        plan_transfer.cache_clear()
        start = process_time()
        try:
            plan = plan_transfer(source, target, collectives_only)
        except LayoutError:
            continue
        plans.append((plan, plan.received_elements))
        seconds.append(process_time() - start)
        check(plan)
    ratio = sum(received for _, received in plans) / sum(plan.lower_bound for plan, _ in plans)
    print(
        f"{title}: {len(plans)} of {len(pairs)} planned, {ratio:.3f} of the lower bound, "
        f"median {median(seconds) * 1e3:.1f} ms, slowest {max(seconds) * 1e3:.0f} ms"
    )
    return [received for _, received in plans]


def random_cases(meshes, count):
    rng = random.Random(0)
    for _ in range(count):
        mesh = random_mesh(rng, meshes)
        shape = tuple(rng.choice([8, 12, 16, 24, 48]) for _ in range(3))
        other = regrouped(rng, shape) if rng.random() < 0.5 else shape
        yield random_layout(rng, mesh, shape), random_layout(rng, mesh, other)


def main(path):
    cases = list(xla_cases(path))
    xla = [case["xla"]["sum"] for *_, case in cases]
    print(f"XLA: {sum(xla) / sum(case['lower_bound']['sum'] for *_, case in cases):.3f}")
    for title, collectives_only in (("collectives alone", True), ("default", False)):
        ours = measure(title, [case[:2] for case in cases], collectives_only)
        print("  above XLA in", sum(a > b for a, b in zip(ours, xla, strict=True)), "cases")
    for title, meshes, count in (
        ("2x2", [(2, 2)], 300),
        ("6 and 12 devices", [(6,), (2, 3), (3, 4), (2, 6), (2, 3, 2)], 300),
        ("64 devices", [(8, 8), (4, 4, 4), (2, 4, 8)], 60),
    ):
        measure(title, list(random_cases(meshes, count)), collectives_only=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
