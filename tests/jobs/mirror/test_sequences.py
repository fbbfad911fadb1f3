"""Random sequences of what users and machines do, held against a model of what must be true."""

import os
import random
import shutil
from collections import defaultdict
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from graphmill.engine import ConfigError
from graphmill.jobs.service.history import History
from graphmill.jobs.state.queue import Queue
from graphmill.jobs.stores import Folder
from tests.jobs.fleet import WIDTH, files_in
from tests.jobs.mirror.nights import Nights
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
        self.together = set()
        """The seeds that the parts in `b` have had side by side, as sets of names and seeds."""
        self.error, self.is_state_lost = Killed, False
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
                if self.writes_left < 0 and self.error is Killed:
                    raise Killed
                if self.writes_left == -1:
                    raise self.error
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
        self.together.add(frozenset((name, self.seeds[name]) for name in self.models("b")))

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
        self.write_model(f"a/{number}/model.onnx" if folder == "a" else f"{old[:9]}_{number}.onnx")
        self.note_pairs(folder)

    def move(self, _):
        self.root = self.root.rename(self.root.with_name(f"source{next(self.numbers)}"))

    def hotfix(self, folder):
        name = self.random.choice(self.models(folder))
        if (path := self.output / name).exists() and not self.is_interrupted:
            with path.open("ab") as file:
                file.write(b"\x32\x03fix")  # a doc string
            self.protected[name] = path.read_bytes()

    def new_request(self, folder):
        """Samples change no model, and never go out."""
        (samples := self.root / folder / "samples" / str(next(self.numbers))).mkdir(parents=True)
        np.savez(samples / "a.npz", x=np.ones((1, WIDTH), np.float32))

    def linked_request(self, folder):
        """A request lies beside the model, and the job copies every file that is no sample."""
        if not self.is_interrupted:
            (samples := self.root / folder / "samples").mkdir(exist_ok=True)
            np.savez(request := samples.with_name("r.npz"), x=np.ones((1, WIDTH), np.float32))
            (link := samples / "link.npz").symlink_to(request)
            self.run(sources={"path": str(self.root), "companions": "*.npz"})
            assert not any(name.endswith(".npz") for name in self.site.files())
            link.unlink()
            request.unlink()

    def expire(self, folder):
        shutil.rmtree(self.root / folder / "samples", ignore_errors=True)

    def other_job(self, folder):
        """It has a model of the same name, and may neither publish nor roll back."""
        name = self.random.choice(self.models(folder))
        if (self.output / name).exists() and not (self.is_interrupted or self.is_state_lost):
            shutil.rmtree(theirs := self.site.fleet.folder / "theirs", ignore_errors=True)
            self.site.fleet.source, before = theirs, self.site.contents()
            self.site.add(name.removesuffix(".onnx"), seed=199)
            job = theirs.with_suffix(".yaml")
            job.write_text("{sources: theirs, output: output, chain: fold, prune: true}")
            self.site.cli("run", target=job, status=1)
            self.site.cli("rollback", target=job, status=2)
            (rest,) = UNITS.keys() - {folder}
            ours = self.served(rest).keys() & self.seeds.keys()
            for pattern in (f"/{name}" for name in ours):
                self.site.cli("run", pattern, "--prune", "--adopt", target=job, status=2)
            assert self.site.contents() == before

    def unmount(self, folder):
        if self.is_interrupted:
            return
        away, before = (self.root / folder).rename(self.root.parent / "away"), self.site.contents()
        (self.root / folder).mkdir()
        (self.root / folder / "NOT_MOUNTED").touch()
        self.start(prune=True)
        shutil.rmtree(self.root / folder)
        away.rename(self.root / folder)
        assert {name for name in before if name.startswith(folder)} <= self.site.files()

    def remount(self, folder):
        """The folder is missing when the run lists it, and is back before it prunes."""
        if not self.is_interrupted:
            away = (self.root / folder).rename(self.root.parent / "away")
            served = self.served(folder).keys() & self.seeds.keys()
            self.start(prune=True, meanwhile=lambda: away.rename(self.root / folder))
            assert served <= self.site.files()

    def unmount_midway(self, folder):
        if not self.is_interrupted:
            away, served = self.root.parent / "away", self.served(folder).keys() & self.seeds.keys()
            for name in served:
                (self.root / name).touch()
            self.start(limits={"attempts": 1}, meanwhile=lambda: (self.root / folder).rename(away))
            away.rename(self.root / folder)
            assert served <= self.site.files()

    def undo_exclusion(self, folder):
        """The job file leaves the folder out when the run begins, and is put right meanwhile."""
        if not self.is_interrupted:
            served = self.served(folder).keys()
            sources = {"path": str(self.root), "exclude": f"/{folder}/"}
            self.start(prune=True, sources=sources, meanwhile=self.site.job)
            assert served <= self.site.files()

    def overwrite_pinned(self, folder):
        """Someone copies a file over a rolled-back model, and the next run tells."""
        names = sorted(name for name in self.pinned & self.seeds.keys() if name.startswith(folder))
        if names and not (self.is_interrupted or self.is_state_lost):
            path = self.output / names[0]
            path.write_bytes((content := path.read_bytes()) + b"\x32\x03new")
            assert self.start()[names[0].removesuffix(".onnx")] == "foreign_output"
            path.write_bytes(content)

    def lose_state(self, _):
        if not self.is_interrupted:
            self.site.lose_state()
            self.is_state_lost = True

    def roll_back(self, folder, interrupt=False):
        if self.is_interrupted or self.is_state_lost:
            return
        history = History(self.site.output)
        if interrupt:
            self.writes_left, self.error = self.random.randrange(25), KeyboardInterrupt
        with suppress(ConfigError, OSError, KeyboardInterrupt):
            history.roll_back([f"/{folder}"], None, False, print)
        self.writes_left = None
        self.release_claims()  # Ctrl-C in the middle of a record's write leaves its claim to expire
        with suppress(ConfigError):
            if any(record.holdings.is_rolling_back for record in history.select([f"/{folder}"])):
                history.roll_back([f"/{folder}"], None, False, print)
            for record in (r for r in history.select([f"/{folder}"]) if r.holdings.pinned):
                self.pinned.add(record.name)
                self.protected.pop(f"{record.name}_data", None)  # that of a later version
                for name in (*record.holdings.files, f"{folder}/config.pbtxt"):
                    self.protected[name] = (self.output / name).read_bytes()

    def stop_rollback(self, folder):
        self.roll_back(folder, interrupt=True)

    def lose_pinned_file(self, folder):
        names = [name for name in self.pinned if name.startswith(folder)]
        is_fixed = any(content.endswith(b"fix") for content in self.protected.values())
        if names and not (is_fixed or self.is_state_lost):
            (self.output / self.random.choice(sorted(names))).unlink()
            self.run()

    def unpin(self, folder):
        if self.is_state_lost:  # only --adopt releases a pin then
            return
        with suppress(ConfigError):
            History(self.site.output).pin([f"/{folder}"], False)
        self.pinned = {name for name in self.pinned if not name.startswith(folder)}
        self.protected = {
            name: content
            for name, content in self.protected.items()
            if not name.startswith(folder) or content.endswith(b"fix")
        }

    def crash(self, _):
        self.writes_left, self.error = self.random.randrange(90), Killed
        with suppress(Killed):
            self.start()
        self.is_interrupted, self.writes_left = self.writes_left < 0, None
        self.release_claims()

    def release_claims(self):
        """As the next run would, once they expire."""
        queue = Queue(self.site.state.location)
        for record in queue.records().values():
            if record.state in ("running", "queued"):
                queue.advance(record, state="queued", attempts=0)

    def storage_fault(self, _):
        """One write fails, after which the units are whole without another run."""
        if self.is_interrupted:
            return
        self.writes_left, self.error = self.random.randrange(90), OSError(28, "No space")
        with suppress(OSError):
            self.start(limits={"attempts": 1})
        self.writes_left = None
        self.release_claims()
        self.check_units()

    def start(self, **flags):
        policy = self.random.choice(["keep", "keep", "keep", "copy", "omit"])
        keys = {"sources": str(self.root), "chain": "fold", "on_failure": policy, "history": 2}
        return self.site.run(**{"prune": self.random.random() < 0.5, **keys, **flags})

    def run(self, _=None, **flags):
        outcomes, self.is_interrupted = self.start(**flags), False
        self.check_units()
        for folder in UNITS:
            names, config = self.models(folder), f"{folder}/config.pbtxt"
            is_held = any(name.startswith(folder) for name in self.protected)
            is_held |= folder == "b" and bool(self.served("b").keys() - {*names})
            if all(self.seeds[name] for name in names) and not is_held:
                assert {outcomes[n.removesuffix(".onnx")] for n in names} <= {"done", "cached"}
                assert self.served(folder).items() >= {(n, self.seeds[n]) for n in names}
                assert (self.output / config).read_text() == (self.root / config).read_text()

    def served(self, folder):
        paths = (self.output / folder).rglob("*.onnx")
        return {path.relative_to(self.output).as_posix(): seed_of(path) for path in paths}

    def check_units(self):
        assert not any("samples" in name for name in self.site.files())
        for folder in UNITS:
            served = {n: seed for n, seed in self.served(folder).items() if n in self.seeds}
            for name, seed in served.items():
                config = (self.output / folder / "config.pbtxt").read_text()
                assert (seed, config) in self.pairs[name], name
            if folder == "b":
                assert any(served.items() <= seeds for seeds in self.together), served

    def check_models_are_whole(self):
        for path in self.output.rglob("*.onnx"):
            seed_of(path)

    def check_protected(self):
        for name, content in self.protected.items():
            assert (self.output / name).read_bytes() == content, name

    def heal(self):
        """With everything repaired, the output is just what a first run would give."""
        was_lost, self.is_state_lost = self.is_state_lost, False
        for folder in UNITS:
            self.unpin(folder)
            self.expire(folder)
            self.retrain(folder)
        for name in self.protected.keys() - self.seeds.keys():
            for path in self.output.glob(f"{name}*"):
                path.unlink()
        self.protected = {}
        self.run(adopt=True, prune=True)
        # What was an orphan when the state was lost is no longer known to be ours.
        strays = files_in(self.output) - files_in(self.root) if was_lost else set()
        assert files_in(self.output) - strays == files_in(self.root)
        assert set(self.start().values()) == {"cached"}
        kept = Queue(self.site.state.location).records().values()
        archived = {f"history/{digest}" for record in kept for digest in record.holdings.archived()}
        assert set(self.site.state.list("history")) <= archived


STEPS = ["run"] * 5 + ["crash", "retrain", "fail"] * 2
STEPS += ["edit", "configure", "rename", "move", "hotfix", "roll_back", "unpin"]
STEPS += ["new_request", "expire", "other_job", "unmount", "storage_fault", "stop_rollback"]
STEPS += ["lose_pinned_file", "overwrite_pinned", "linked_request"]
STEPS += ["remount", "unmount_midway", "undo_exclusion"]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, SEEDS))]
)
def test_any_sequence_keeps_the_promises(local, seed, monkeypatch):
    world = World(local, seed, monkeypatch)
    world.run()
    for turn in range(36):
        if turn == 28 and seed % 2:
            world.lose_state(None)
        step, folder = world.random.choice(STEPS), world.random.choice([*UNITS])
        print(step, folder)
        getattr(world, step)(folder)
        world.check_protected()
    world.heal()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_any_sequence_keeps_a_saving_or_reports_its_loss(local, seed):
    nights, choose = Nights(local), random.Random(seed).choice
    nights.deploy(seed=1)
    nights.record(day=0)
    nights.run()

    def expire(_):
        shutil.rmtree(nights.samples, ignore_errors=True)

    def drift(day):
        expire(day)
        nights.record(day, scale=30)

    harmless = {
        "new request": lambda day: nights.record(day, count=1),
        "rejected request": lambda day: nights.record(day, count=1, at=1000),
        "expiry": expire,
        "touch": lambda _: (local.source / "m/model.onnx").touch(),
        "new companion": lambda day: local.write("m/config.json", str(day)),
    }
    others = {
        "new source": nights.deploy,
        "drift": drift,
        "lost file": lambda _: nights.model.unlink(),
    }
    for day in range(2, 16):
        event, was_lossy, served = (
            choose([*harmless] * 2 + [*others]),
            nights.is_lossy,
            nights.model.read_bytes(),
        )
        print(event)
        (harmless | others)[event](day)
        nights.run(force=choose([False, False, True]), on_failure=choose(["keep", "copy", "omit"]))
        if was_lossy and event in harmless:
            assert nights.model.read_bytes() == served
        assert nights.is_lossy != bool(nights.result.lost_saving)
        if not nights.is_lossy and choose([False, True]):
            expire(day)
            nights.record(100 + day)
            assert (nights.run(), nights.is_lossy) == ("done", True)
