import json
import random
from itertools import product
from math import prod

import pytest

from graphmill.engine import Effort
from graphmill.plugins.layout.solvers.least_memory import (
    MemoryProblem,
    Operation,
    SplitTensor,
    allowed_axes,
    least_memory,
    local_assignments,
    mesh_shapes,
)
from tests.plugins.layout.rig import outside_data


def random_problem(rng):
    sizes = {dim: rng.choice([2, 3, 4, 6, 8, 12]) for dim in "abcde"}
    tensors, operations = {}, []
    for name in map(str, range(rng.randint(2, 8))):
        inputs = rng.sample(list(tensors), min(len(tensors), rng.randint(0, 2)))
        dims = tuple(rng.sample(list(sizes), rng.randint(0, 3)))
        tensors[name] = SplitTensor(4 * prod(sizes[dim] for dim in dims), dims)
        operations.append(Operation(tuple(inputs), (name,)))
    del sizes["e"]
    kept = frozenset(name for name in tensors if rng.random() < 0.3)
    pins = {"a": "x"} if rng.random() < 0.2 else {}
    return MemoryProblem(tensors, operations, sizes, kept, [("b", "c")][: rng.randint(0, 1)], pins)


def peak_by_replay(problem, mesh, layout):
    operations, live, peak = [problem.operations[i] for i in problem.order], {}, 0
    for step, operation in enumerate(operations):
        assert set(operation.inputs) <= set(live)
        for name in operation.outputs:
            tensor = problem.tensors[name]
            live[name] = tensor.size_bytes // prod(mesh.get(layout.get(d), 1) for d in tensor.dims)
        peak = max(peak, sum(live.values()))
        needed = problem.kept.union(*(later.inputs for later in operations[step + 1 :]))
        live = {name: size for name, size in live.items() if name in needed}
    return peak


def legal_layouts(problem, mesh):
    for axes in product([None, *mesh], repeat=len(problem.sizes)):
        layout = {dim: axis for dim, axis in zip(problem.sizes, axes, strict=True) if axis}
        touched = (
            {dim for name in op.inputs + op.outputs for dim in problem.tensors[name].dims}
            & {*layout}
            for op in problem.operations
        )
        if (
            all(problem.sizes[dim] % mesh[axis] == 0 for dim, axis in layout.items())
            and all(len({layout[dim] for dim in dims}) == len(dims) for dims in touched)
            and all(len(layout.keys() & rivals) < 2 for rivals in problem.rivals)
            and problem.pins.items() <= layout.items()
        ):
            yield layout


def test_agrees_with_brute_force():
    for seed in range(150):
        rng = random.Random(seed)
        problem, mesh = random_problem(rng), {"x": rng.choice([2, 4]), "y": rng.choice([1, 2, 3])}
        legal = list(legal_layouts(problem, mesh))
        solution = least_memory(problem, [mesh], Effort(25e6))
        assert (solution is None) == (not legal)
        if solution:
            best = min((peak_by_replay(problem, mesh, it), -len(it)) for it in legal)
            assert solution.assignment in legal
            assert (solution.peak_bytes, -len(solution.assignment), solution.gap) == (*best, 0)


def test_meshes_need_not_be_powers_of_two():
    assert mesh_shapes(12) == [(12,), (6, 2), (4, 3), (3, 2, 2)]


def test_with_no_effort_nothing_is_split_and_the_gap_says_so():
    problem = MemoryProblem({"t": SplitTensor(64, ("a",))}, [Operation((), ("t",))], {"a": 4})
    solution = least_memory(problem, [{"x": 2}], Effort(0, deadline=0))
    assert (solution.assignment, solution.peak_bytes, solution.gap) == ({}, 64, 1)


@pytest.fixture(scope="module")
def cases():
    return json.loads(outside_data("automtf_cases.json").read_text())


def read_graph(graph):
    shapes = {name: dict(dims) for name, dims in graph["tensors"].items()}
    fixed = {dim for op in graph["ops"] for dim in op.get("unsplittable", [])}
    sizes = {dim: size for shape in shapes.values() for dim, size in shape.items()}
    return MemoryProblem(
        {
            name: SplitTensor(4 * prod(shape.values()), tuple(shape))
            for name, shape in shapes.items()
        },
        [Operation(tuple(op["inputs"]), tuple(op["outputs"])) for op in graph["ops"]],
        {d: size for d, size in sizes.items() if d not in fixed and not d.startswith("_anonymous")},
        frozenset(graph["outputs"]),
    )


@pytest.mark.slow
def test_auto_mtf_layouts(cases):
    for case in cases["layout_cases"]:
        problem, mesh = read_graph(case["graph"]), dict(case["mesh"])
        solution = least_memory(problem, [mesh], Effort(25e6))
        assert solution.assignment in case["expected_layouts"], case["id"]
        assert solution.peak_bytes == case["derived"]["peak_bytes"]
        assert problem.peak_bytes(mesh, {}) == case["derived"]["unsplit_peak_bytes"]
        assert solution.variables <= case.get("max_solver_variables", solution.variables)
        for other in case.get("no_worse_than", []):
            assert problem.peak_bytes(mesh, other) >= solution.peak_bytes


@pytest.mark.slow
def test_auto_mtf_meshes(cases):
    for case in cases["mesh_enumeration_cases"]:
        assert [*map(list, mesh_shapes(case["devices"], case["max_mesh_axes"]))] == case["expected"]
    for case in cases["mesh_search_cases"]:
        shapes = mesh_shapes(case["devices"], case["max_mesh_axes"])
        meshes = [{f"mesh_{i}": size for i, size in enumerate(shape)} for shape in shapes]
        solution = least_memory(read_graph(case["graph"]), meshes, Effort(25e6))
        assert solution.mesh == dict(case["expected_mesh"])
        assert solution.assignment in case["expected_layouts"]
        assert solution.peak_bytes == case["derived"]["peak_bytes"]


@pytest.mark.slow
def test_auto_mtf_schedules_and_counts(cases):
    for case in cases["schedule_cases"]:
        order = [case["graph"]["ops"][index]["name"] for index in read_graph(case["graph"]).order]
        assert order in case["expected_orders"], case["id"]
    for case in cases["validator_cases"]:
        allowed = allowed_axes(read_graph(case["graph"]), dict(case["mesh"]))
        assert allowed == case["expected_allowed_axes"]
    for case in cases["assignment_count_cases"]:
        allowed = dict.fromkeys(range(case["dimensions"]), range(case["mesh_axes"]))
        assert len(local_assignments(tuple(allowed), allowed)) == case["expected"]
