"""Ray's part played in this process, so that the queue's rules can be tested in milliseconds.

All else is real, the fork server included. The slow tests use Ray itself.
"""

from contextlib import nullcontext
from types import SimpleNamespace

from graphmill.jobs.executors.ray import dispatch
from graphmill.jobs.service import driver
from graphmill.jobs.tasks import entry as worker


class Call:
    def __init__(self, *arguments):
        self.arguments = arguments


def use_inline_ray(monkeypatch):
    """Return a stand-in whose `sessions` counts how often Ray would have been started."""

    def session(*_):
        ray.sessions += 1
        return nullcontext()

    ray = SimpleNamespace(
        sessions=0,
        exceptions=dispatch.ray.exceptions,
        nodes=lambda: [{"NodeID": "n", "Alive": True, "Resources": {"CPU": 1, "memory": 1 << 30}}],
        wait=lambda calls, timeout: (calls[:1], calls[1:]),
        get=lambda call: worker.work(*call.arguments),
        cancel=lambda call, force: None,
    )
    monkeypatch.setattr(dispatch, "ray", ray)
    monkeypatch.setattr(dispatch, "_remote", lambda *_: SimpleNamespace(remote=Call))
    monkeypatch.setattr(driver, "ray_session", session)
    return ray
