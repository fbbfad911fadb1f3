import pytest

from tests.jobs.fleet import Fleet, install_faulty_plugin


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    yield fleet
    fleet.open_gates()


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder for PYTHONPATH that holds the faulty plugin."""
    return install_faulty_plugin(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def faulty_plugin(site):
    """The faulty plugin, here and in the fork server, which the tests of a module share."""
    from graphmill.jobs.tasks.entry import _isolator

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", str(site), prepend=":")
        yield
        _isolator().close()


@pytest.fixture
def inline_ray(monkeypatch, faulty_plugin):
    from tests.jobs.inline_ray import use_inline_ray

    return use_inline_ray(monkeypatch)
