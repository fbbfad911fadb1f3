"""Random sequences of what users and machines do, held against a model of what must be true."""

import os
import random
from collections import defaultdict
from contextlib import suppress
from itertools import count

import pytest

from graphmill.engine import ConfigError
from graphmill.jobs.service.history import History
from graphmill.jobs.state.queue import Queue
from graphmill.jobs.stores import Folder
from tests.jobs.fleet import files_in
from tests.jobs.mirror.site import seed_of

UNITS = {"a": ["1/model"], "b": ["encoder", "decoder"]}
SEEDS = int(os.environ.get("GRAPHMILL_SEQUENCES", 6))
"""How many sequences to try. All but the first are slow tests."""


class Killed(Exception):
    """Raised by every write once the process is meant to be dead."""


class World:
    """Two folders, each with a configuration and its models, and what we know about them."""

    def __init__(self, site, seed, patch):
        self.site, self.random, self.numbers = site, random.Random(seed), count(1)
        self.root, self.output = site.source, site.fleet.output
        self.seeds = {}
        """Each source model's seed, or None while it is broken."""
        self.pairs = defaultdict(set)
        """For each model, the seeds and configurations that the source has had side by side."""
        self.protected = {}
        """The bytes of the files that someone has changed or pinned."""
        self.pinned, self.writes_left, self.is_interrupted = set(), None, False
        for method in ("put", "create", "delete", "copy_from"):
            patch.setattr(Folder, method, self._mortal(getattr(Folder, method)))
        for folder, names in UNITS.items():
            self.seeds |= dict.fromkeys(f"{folder}/{name}.onnx" for name in names)
            self.retrain(folder)

    def _mortal(self, write):
        def write_unless_killed(store, *arguments, **options):
            if self.writes_left is not None:
                self.writes_left -= 1
                if self.writes_left < 0:
                    raise Killed
            done = write(store, *arguments, **options)
            if store.root == self.output:
                self.check_models_are_whole()
            return done

        return write_unless_killed

    def models(self, folder):
        return [name for name in self.seeds if name.startswith(f"{folder}/")]

    def note_pairs(self, folder):
        for name in self.models(folder):
            self.pairs[name].add(
                (self.seeds[name], (self.root / folder / "config.pbtxt").read_text())
            )

    def write_model(self, name):
        self.seeds[name], path = next(self.numbers), self.root / name
        (data := path.with_name(f"{path.name}_data")).unlink(missing_ok=True)
        self.site.fleet.source = self.root
        external = data.name if self.random.random() < 0.6 else None
        self.site.add(name.removesuffix(".onnx"), seed=self.seeds[name], data=external)

    def edit(self, folder):
        self.write_model(self.random.choice(self.models(folder)))
        self.note_pairs(folder)

    def configure(self, folder):
        (self.root / folder / "config.pbtxt").write_text(f"version: {next(self.numbers)}")
        self.note_pairs(folder)

    def retrain(self, folder):
        for name in self.models(folder):
            self.write_model(name)
        self.configure(folder)

    def fail(self, folder):
        self.seeds[name := self.random.choice(self.models(folder))] = None
        (self.root / name).write_text("truncated")
        (self.root / f"{name}_data").unlink(missing_ok=True)
        if self.random.random() < 0.5:
            self.configure(folder)

    def rename(self, folder):
        old = self.random.choice(self.models(folder))
        (self.root / old).unlink()
        (self.root / f"{old}_data").unlink(missing_ok=True)
        del self.seeds[old]
        number = next(self.numbers) + 1
        self.write_model(f"a/{number}/model.onnx" if folder == "a" else f"b/m{number}.onnx")
        self.note_pairs(folder)

    def move(self, _):
        self.root = self.root.rename(self.root.with_name(f"source{next(self.numbers)}"))

    def hotfix(self, folder):
        name = self.random.choice(self.models(folder))
        if (path := self.output / name).exists() and not self.is_interrupted:
            with path.open("ab") as file:
                file.write(b"\x32\x03fix")  # a doc string
            self.protected[name] = path.read_bytes()

    def roll_back(self, folder):
        if self.is_interrupted:
            return
        with suppress(ConfigError, OSError):
            restored = History(self.site.output).roll_back([f"/{folder}"], None, False, print)
            for record in restored:
                self.pinned.add(record.name)
                for name in (*record.holdings.files, f"{folder}/config.pbtxt"):
                    self.protected[name] = (self.output / name).read_bytes()

    def unpin(self, folder):
        with suppress(ConfigError):
            History(self.site.output).pin([f"/{folder}"], False)
        self.pinned = {name for name in self.pinned if not name.startswith(folder)}
        self.protected = {
            name: content
            for name, content in self.protected.items()
            if not name.startswith(folder) or content.endswith(b"fix")
        }

    def crash(self, _):
        self.writes_left = self.random.randrange(60)
        with suppress(Killed):
            self.start()
        self.is_interrupted, self.writes_left = self.writes_left < 0, None
        queue = Queue(self.site.state.location)
        for record in queue.records().values():  # as the next run would, once the claims expire
            if record.state in ("running", "queued"):
                queue.advance(record, state="queued", attempts=0)

    def start(self, **flags):
        policy = self.random.choice(["keep", "keep", "keep", "copy", "omit"])
        keys = {"sources": str(self.root), "chain": "fold", "on_failure": policy, "history": 2}
        return self.site.run(**{"prune": self.random.random() < 0.5, **keys, **flags})

    def run(self, _=None, **flags):
        outcomes, self.is_interrupted = self.start(**flags), False
        for folder in UNITS:
            names = self.models(folder)
            is_held = any(name.startswith(folder) for name in self.protected)
            is_healthy = all(self.seeds[name] for name in names) and not is_held
            for name in names:
                if is_healthy:
                    assert outcomes[name.removesuffix(".onnx")] in ("done", "cached")
                    assert seed_of(self.output / name) == self.seeds[name]
                if (self.output / name).exists():
                    config = (self.output / folder / "config.pbtxt").read_text()
                    assert (seed_of(self.output / name), config) in self.pairs[name], name
            if is_healthy:
                config = f"{folder}/config.pbtxt"
                assert (self.output / config).read_text() == (self.root / config).read_text()

    def check_models_are_whole(self):
        for path in self.output.rglob("*.onnx"):
            seed_of(path)

    def check_protected(self):
        for name, content in self.protected.items():
            assert (self.output / name).read_bytes() == content, name

    def heal(self):
        """With everything repaired, the output is just what a first run would give."""
        for folder in UNITS:
            self.unpin(folder)
            self.retrain(folder)
        for name in self.protected.keys() - self.seeds.keys():
            for path in self.output.glob(f"{name}*"):
                path.unlink()
        self.protected = {}
        self.run(adopt=True, prune=True)
        assert files_in(self.output) == files_in(self.root)
        assert set(self.start().values()) == {"cached"}
        kept = Queue(self.site.state.location).records().values()
        archived = {f"history/{digest}" for record in kept for digest in record.holdings.archived()}
        assert set(self.site.state.list("history")) <= archived


STEPS = ["run"] * 5 + ["crash", "retrain", "fail"] * 2
STEPS += ["edit", "configure", "rename", "move", "hotfix", "roll_back", "unpin"]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, SEEDS))]
)
def test_any_sequence_keeps_the_promises(local, seed, monkeypatch):
    world = World(local, seed, monkeypatch)
    world.run()
    for _ in range(30):
        step, folder = world.random.choice(STEPS), world.random.choice([*UNITS])
        print(step, folder)
        getattr(world, step)(folder)
        world.check_protected()
    world.heal()
