import itertools
import random
from pathlib import Path

import pytest

from graphmill.engine import Effort
from graphmill.plugins.inplace.packing.greedy import first_fit, greedy_rounds
from graphmill.plugins.inplace.packing.problem import Buffer, PackingProblem, placement_fault
from graphmill.plugins.inplace.packing.search import NoFit, lower_by_windows, search
from graphmill.plugins.inplace.packing.solve import pack, solve_with_cpsat
from graphmill.plugins.inplace.packing.table import read_buffers
from tests.plugins.inplace.packing.problems import scattered, steady, tiling

CHALLENGING = Path(__file__).parents[5] / "shared/data/minimalloc/challenging"


def work(seconds=20):
    """A budget with no clock behind it, so that a busy machine changes nothing."""
    return Effort(seconds * 1e6, float("inf"))


def small(seed, count):
    rng = random.Random(seed)
    alignments, scale = rng.choice([[1], [1, 2, 4], [3, 8]]), rng.choice([1, 1, 4, 6])
    spans = [sorted(rng.sample(range(6), 2)) for _ in range(count)]
    return [
        Buffer(str(i), *span, rng.randint(1, 7) * scale, rng.choice(alignments))
        for i, span in enumerate(spans)
    ]


def brute_force(buffers):
    """Every placement can be let down to one in which the buffers are dropped in some order."""

    def height(order):
        tops = [0] * 6
        for _, lower, upper, size, alignment in order:
            floor = max(tops[lower:upper])
            tops[lower:upper] = [floor + -floor % alignment + size] * (upper - lower)
        return max(tops)

    return min(map(height, itertools.permutations(buffers)))


def assert_valid(buffers, packing):
    assert placement_fault(buffers, packing.offsets, packing.arena_bytes) is None


@pytest.mark.parametrize("seed", range(100))
def test_small_cases_agree_with_brute_force(seed):
    buffers = small(seed, 6)
    best = brute_force(buffers)
    packing = pack(buffers, work())
    assert_valid(buffers, packing)
    assert packing.arena_bytes == packing.lower_bound_bytes == best
    assert pack(buffers, work(), best).arena_bytes == best
    assert pack(buffers, work(), best - 1).lower_bound_bytes == best


@pytest.mark.parametrize("seed", range(30))
def test_the_search_and_cp_sat_prove_the_same_optimum(seed):
    problem = PackingProblem.of(small(seed, 8))
    offsets, best = solve_with_cpsat(problem, next(greedy_rounds(problem, 0, work())), 0, work(100))
    assert problem.height(offsets) == best
    assert problem.height(search(problem, best, work(), seed)) == best
    with pytest.raises(NoFit):
        search(problem, best - 1, work(), seed)


@pytest.mark.parametrize("seed", range(6))
def test_a_perfect_tiling_is_found(seed):
    buffers = tiling(seed, 40)
    packing = pack(buffers, work())
    assert_valid(buffers, packing)
    assert packing.arena_bytes == 1024


def test_too_many_buffers_to_search_still_come_close():
    buffers = scattered(0, 3000, 100)
    packing = pack(buffers, work(0.5))
    assert_valid(buffers, packing)
    assert packing.arena_bytes <= 1.05 * packing.lower_bound_bytes


def test_a_long_run_of_hard_layers_is_packed_window_by_window():
    layer = tiling(3, 40)
    buffers = [
        buffer._replace(lower=buffer.lower + 1024 * index, upper=buffer.upper + 1024 * index)
        for index in range(50)
        for buffer in layer
    ]
    buffers.append(Buffer("held throughout", 0, 51_200, 7))
    problem = PackingProblem.of(buffers)
    assert problem.height(next(greedy_rounds(problem, 0, work()))) > 1031
    packing = pack(buffers, work())
    assert_valid(buffers, packing)
    assert packing.arena_bytes == 1031


@pytest.mark.parametrize("seed", range(5))
def test_windows_and_first_fit_leave_a_valid_placement(seed):
    rng = random.Random(seed)
    buffers = [b._replace(alignment=rng.choice([1, 8])) for b in steady(seed, 150, 12_000)]
    problem = PackingProblem.of(buffers)
    fitted = first_fit(problem, work())
    lowered = lower_by_windows(
        problem, fitted, problem.height(fitted) * 95 // 100, work(0.15), seed
    )
    assert problem.height(lowered) <= problem.height(fitted)
    for offsets in (fitted, lowered):
        ordered = [buffers[index] for index in problem.source]
        assert placement_fault(ordered, offsets.tolist(), problem.height(offsets)) is None


def test_equal_sizes_need_no_search():
    problem = PackingProblem.of([Buffer(str(i), i, i + 2 + 7 * (i % 2), 64) for i in range(300)])
    assert problem.height(first_fit(problem, work())) == problem.per_section(problem.size).max()


def test_the_work_budget_decides_the_answer():
    buffers = steady(0, 200, 40_000)
    first, second = (pack(buffers, work(0.3)) for _ in range(2))
    assert first == second
    assert first.arena_bytes > first.lower_bound_bytes


def test_the_clock_leaves_a_valid_answer_and_says_that_it_struck():
    buffers, effort = steady(0, 200), Effort(1e12, deadline=0)
    assert_valid(buffers, pack(buffers, effort))
    assert effort.timed_out


def test_empty_buffers_and_lifetimes_take_no_room():
    assert pack([], work()).arena_bytes == 0
    assert pack([Buffer("a", 0, 5, 0), Buffer("b", 1, 3, 8)], work()).arena_bytes == 8
    assert pack([Buffer("a", 2, 2, 16), Buffer("b", 1, 3, 8)], work()).arena_bytes == 8


@pytest.mark.parametrize(
    ("offsets", "fault"),
    [([0, 8, 0], None), ([0, 4, 0], "b overlaps a"), ([0, 8, 2], "c is mis"), ([0, 12, 0], "b is")],
)
def test_the_placement_check(offsets, fault):
    buffers = [Buffer("a", 0, 2, 8), Buffer("b", 1, 3, 8), Buffer("c", 2, 3, 4, 4)]
    found = placement_fault(buffers, offsets, 16)
    assert found is None if fault is None else found.startswith(fault)


@pytest.mark.slow
@pytest.mark.skipif(not CHALLENGING.is_dir(), reason="needs MiniMalloc's benchmark files")
@pytest.mark.parametrize("name", "ABCDEFGHIJK")
def test_minimalloc_problems_fit(name):
    buffers, _ = read_buffers(CHALLENGING / f"{name}.1048576.csv")
    packing = pack(buffers, work(), 2**20)
    assert_valid(buffers, packing)
    assert packing.arena_bytes <= 2**20
