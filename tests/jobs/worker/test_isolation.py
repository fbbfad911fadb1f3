"""One model's crash, hang or leak never reaches another, though small models share a child."""

import psutil
import pytest

from graphmill.jobs import run
from graphmill.jobs.worker import entry
from tests.jobs.fleet import wait_for
from tests.jobs.rig import is_alive

pytestmark = pytest.mark.usefixtures("local_executor")


def results(fleet, **keys):
    return {model.name.removesuffix(".onnx"): model for model in run(fleet.job_file(**keys)).models}


def add_in_order(fleet, **faults):
    """Larger models go first."""
    for place, (name, fault) in enumerate(faults.items()):
        fleet.add(name, fault=fault, layers=len(faults) - place)


def children(fleet, name):
    return [pid for seen, pid in fleet.seen() if seen == name]


def test_models_that_crash_hang_or_hoard_fail_alone(fleet):
    add_in_order(fleet, segfault="segfault", hang="hang", memory="memory", good="")
    overrides = [
        {"match": "hang.onnx", "limits": {"time": "3s"}},
        {"match": "memory.onnx", "limits": {"memory": "250MB"}},
    ]
    models = results(fleet, overrides=overrides)

    outcomes = {name: (model.cause, model.attempts) for name, model in models.items()}
    failures = {"segfault": ("crash", 3), "hang": ("timeout", 1), "memory": ("memory", 1)}
    assert outcomes == {**failures, "good": (None, 1)}
    assert "Segmentation fault" in models["segfault"].error
    assert "faulty_plugin.py" in models["segfault"].error
    assert "faulty_plugin.py" in models["hang"].error
    fleet.assert_published("good")
    ended = [pid for name, pid in fleet.seen() if name != "good"]
    ended.append(int((fleet.desk / "grandchild").read_text()))
    wait_for(lambda: not any(map(is_alive, ended)))


def test_memory_that_a_fork_shares_counts_once(fleet):
    fleet.add("m", fault="forked")
    assert results(fleet, limits={"memory": "400MB"})["m"].status == "done"


def test_small_models_share_a_child_and_get_the_bytes_that_a_new_one_gives(fleet, monkeypatch):
    add_in_order(fleet, a="", b="", c="")
    chain = ["faulty", "fold", "patterns"]
    results(fleet, chain=chain)
    assert len({pid for _, pid in fleet.seen()[1:]}) == 1

    monkeypatch.setattr(entry, "_SMALL_BYTES", 0)
    results(fleet, chain=chain, output=str(apart := fleet.folder / "apart"))
    assert len({pid for _, pid in fleet.seen()[2:]}) == 4
    for file in fleet.output.glob("*.onnx"):
        assert file.read_bytes() == (apart / file.name).read_bytes()


@pytest.mark.parametrize(
    "what", ["memory", "a thread", "a process", "a file open", "the folder", "a variable"]
)
def test_a_child_in_which_a_model_leaves_something_is_replaced(fleet, what):
    add_in_order(fleet, first=f"leave {what}", second="")
    assert {model.status for model in results(fleet).values()} == {"done"}
    (first,), (second,) = children(fleet, "first"), children(fleet, "second")
    assert first != second
    wait_for(lambda: not is_alive(first))


@pytest.mark.parametrize("what", ["a crash", "an error"])
def test_a_fault_that_an_earlier_model_caused_is_not_counted(fleet, what):
    add_in_order(fleet, first=f"leave {what}", second="")
    second = results(fleet)["second"]
    assert (second.status, second.attempts) == ("done", 1)
    assert not any(report.error for report in second.passes)
    spoilt, new = children(fleet, "second")
    assert [spoilt] == children(fleet, "first") != [new]


def test_a_crash_on_a_test_input_does_not_fail_a_model_in_a_used_child(fleet):
    add_in_order(fleet, first="", second="fragile")
    second = results(fleet)["second"]
    assert (second.verification, second.attempts) == ("verified", 1)
    assert len(children(fleet, "second")) == 2


def test_an_idle_child_that_has_died_is_replaced(fleet):
    fleet.add("first")
    results(fleet)
    psutil.Process(fleet.child_of("first")).kill()
    fleet.add("second")
    assert results(fleet)["second"].attempts == 1
    fleet.assert_published("first", "second")
