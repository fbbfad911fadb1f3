"""A build's real samples, and the ways of calling the model that follow from them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from graphmill.engine.runtime.sessions import runtime_message
from graphmill.engine.runtime.target import Target
from graphmill.engine.runtime.values import Feeds, Run
from graphmill.engine.samples.readers import SampleFile, SampleReader, read_file, sample_paths
from graphmill.engine.samples.rehearsal import Rehearsal, Samples, rehearse, rejection
from graphmill.engine.samples.requests import MOST_REQUESTS, Request, Requests, batch_axes
from graphmill.engine.samples.scripts import NoLaterStep
from graphmill.engine.samples.state import State, end_tokens, find_state
from graphmill.engine.samples.workloads import Workload, mix_of_sizes, other_batches, weigh
from graphmill.engine.settings import Settings

FEWEST_SAMPLES = 32
ADVISED_SAMPLES = 64

_MOST_NAMES = 6  # of inputs in a message, as a decoder has dozens
_in_use: ContextVar["Dataset | None"] = ContextVar("samples", default=None)


@dataclass(eq=False)
class Dataset:
    """The samples that fit a model, split so that those which judge a candidate did not choose it.

    Files are read, and the model is run, only when something first needs it.
    """

    _load: Callable[[], ir.Model]
    _settings: Settings
    _read: Callable[[Requests], None] | None = None
    """Adds the user's requests, if there are any."""
    _path: Path | None = None
    """The model's file, which is quicker to open than the model in memory."""
    _companions: Path | None = None
    _generate: Callable[[], Feeds | None] = lambda: None
    """Makes inputs to time the model on where no sample fits."""
    notes: list[str] = field(default_factory=list)
    """What the verdict should say of how the samples were used."""

    @property
    def files(self) -> Sequence[Path]:
        """The samples' files that fit the model, from the smallest to the largest."""
        ranked = sorted(self._requests.fitting, key=lambda request: request.size_bytes)
        return list(dict.fromkeys(request.path for request in ranked))

    @property
    def misfits(self) -> Sequence[str]:
        """For each file that does not fit the model, why."""
        return self._requests.misfits if self._read else []

    @property
    def count(self) -> int:
        """How many different samples fit the model."""
        return len(self._distinct)

    @property
    def calibration(self) -> Samples:
        """For fitting ranges and weights.

        Like `tuning` and `held_out`, it is a sequence of inputs by name, and also has `scripts`,
        and `arrays(index)` with any labels.
        """
        return self._rehearsal.parts[0]

    @property
    def tuning(self) -> Samples:
        """For choosing among a pass's options."""
        return self._rehearsal.parts[1]

    @property
    def held_out(self) -> Samples:
        """For the gates. A pass must not fit or choose by them, but may widen a range to them."""
        return self._rehearsal.parts[2]

    @property
    def rejected(self) -> int:
        """How many samples were passed over because the source itself fails on them."""
        return len(self._rehearsal.rejections)

    @property
    def feedback(self) -> Mapping[str, str]:
        """For each input that is fed back, the output that holds its next value."""
        return self._rehearsal.state.links

    @cached_property
    def end_tokens(self) -> list[int]:
        """The tokens that end a decoder's answer, as a configuration beside the model has them."""
        return end_tokens(self._companions)

    @property
    def typical(self) -> Feeds | None:
        """One real request of a typical size."""
        return self.workloads[0].feeds if self.has_real_workloads else None

    @property
    def workloads(self) -> Sequence[Workload]:
        """The calls to time, the typical one first. Empty if the model runs on no known input."""
        return self._traffic[0]

    @property
    def has_real_workloads(self) -> bool:
        """Whether the workloads come from the user's samples, and are not generated."""
        return self._traffic[1]

    @cached_property
    def shortage(self) -> str | None:
        """Why the samples cannot show accuracy, and what to bring. None if they can."""
        count = self.count
        asides = [f"{len(self.misfits)} did not fit: {why}" for why in self.misfits[:1]]
        if count >= FEWEST_SAMPLES:
            found = self._rehearsal
            count -= self.rejected
            asides += [f"the source rejects {self.rejected}: {why}" for why in found.rejections[:1]]
            if found.no_later_step:
                return self._why_no_loop(found.no_later_step)
            if count >= FEWEST_SAMPLES and all(found.parts):
                return None
        fed = [str(value.name) for value in self._requests.inputs if not value.is_initializer()]
        names = ", ".join(fed[:_MOST_NAMES])
        names += f" and {len(fed) - _MOST_NAMES} more" if fed[_MOST_NAMES:] else ""
        return (
            f"judging accuracy takes at least {FEWEST_SAMPLES} different real samples, and this "
            f"model has {count}{''.join(f' ({aside})' for aside in asides)}; "
            f"give {ADVISED_SAMPLES} or more real requests as inputs: text, pictures, sound, a "
            f"table, what `graphmill record` keeps, or .npz files that hold {names}"
        )

    def spread(self, count: int) -> list[Request]:
        """Up to `count` requests that differ as much as may be, in their switches and sizes."""
        if len(requests := self._requests.fitting if self._read else []) <= count:
            return list(requests)
        ranked = sorted(requests, key=lambda request: (request.size_bytes, request.digest))
        by_switches = {request.switches: request for request in ranked}
        chosen = [*by_switches.values()][: count // 2] if len(by_switches) > 1 else []
        gaps = count - len(chosen) - 1
        chosen += [ranked[n * (len(ranked) - 1) // max(gaps, 1)] for n in range(gaps + 1)]
        return list(dict.fromkeys(chosen))

    def hold_out_tuning(self) -> None:
        """Give the gates the tuning samples too, when no choice has been made by them."""
        calibration, tuning, held_out = self._rehearsal.parts
        self._rehearsal.parts = [calibration, tuning, held_out + tuning]

    def _hold_out_all(self) -> None:
        """Give the gates every sample, for judging a model that is already made."""
        calibration, tuning, held_out = self._rehearsal.parts
        self._rehearsal.parts = [calibration, tuning, held_out + tuning + calibration]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Have `real_samples` give this dataset, so that a build reads its samples only once."""
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    @cached_property
    def _requests(self) -> Requests:
        requests = Requests(list(self._load().graph.inputs), self._settings.dims)
        if self._read:
            self._read(requests)
        return requests

    @cached_property
    def _distinct(self) -> list[Request]:
        """In the order of their digests, so that the parts do not depend on the files' names."""
        requests = self._requests.fitting
        if len(requests) < ADVISED_SAMPLES:
            requests = [row for request in requests for row in self._requests.rows(request)]
        by_digest = {request.digest: request for request in reversed(requests)}
        return [by_digest[digest] for digest in sorted(by_digest)]

    @cached_property
    def _rehearsal(self) -> Rehearsal:
        if not self._distinct:
            return Rehearsal(State())
        run = self._open()
        first = next((r.feeds for r in self._distinct if not rejection(run, r)), None)
        state = State() if first is None else self._state(first, run)
        ends = self.end_tokens if state.tokens else []
        found = rehearse(self._distinct, state, run, ends)
        if found.rejections:
            self.notes.append(f"the source rejects {len(found.rejections)} of the samples")
        return found

    @cached_property
    def _traffic(self) -> tuple[list[Workload], bool]:
        run, requests = self._open(), self._requests.fitting
        first = next((r.feeds for r in requests if not rejection(run, r)), None)
        if (feeds := first or self._generate()) is None:
            return [], False
        state = self._state(feeds, run)
        if first is None:
            mix = [Workload("sample", "typical", feeds, 1.0)]
        else:  # the token that is derived from a prompt stands for any recorded ones
            prompts = [r for r in requests if state.tokens and state.is_prompt(r.feeds)]
            mix = mix_of_sizes(prompts or requests, lambda request: not rejection(run, request))
        batch, axes = self._settings.batch, batch_axes(self._requests.inputs)
        if len(mix) == 1 and batch == 1:
            mix += other_batches(mix[0].feeds, run, axes)
        try:
            return weigh(mix, state, run, batch, axes), first is not None
        except NoLaterStep as error:
            self.notes.append(f"no new token was timed, as the source fails on that step ({error})")
            return weigh(mix, State(), run, batch, axes), first is not None

    def _open(self) -> Run:
        """The source in onnxruntime, which is the reference whatever the target."""
        reference = Target("standard", self._settings.threads, self._settings.verify.libraries)
        try:
            return reference.load(self._path or self._load())
        except MemoryError:
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base
            why = f"onnxruntime cannot open it: {runtime_message(error)}"

        def fail(feeds: Feeds) -> Feeds:
            raise RuntimeError(why)

        return fail

    def _state(self, feeds: Feeds, run: Run) -> State:
        return find_state(feeds, run(feeds), self._load(), self._settings.feedback)

    def _why_no_loop(self, error: str) -> str:
        name, to = next(iter(self.feedback.items()))
        return (
            f"the output {to!r} seems to be fed back into {name!r}, but the source fails on the "
            f"call that would follow a sample ({error}); name the state with --feedback "
            "INPUT=OUTPUT, or say with --no-feedback that there is none"
        )


def reader_for(
    model: ir.Model, readers: Mapping[str, SampleReader], model_folder: Path | None = None
) -> Callable[[Path], Iterator[Feeds]]:
    """A function that gives the requests in a sample file, as they are meant for `model`."""
    inputs = list(model.graph.inputs)
    return lambda path: read_file(SampleFile(path, inputs, model_folder, MOST_REQUESTS), readers)


def samples_in_use(settings: Settings) -> Dataset | None:
    """The dataset of the build that is running, if it has these settings' samples."""
    dataset = _in_use.get()
    is_same = dataset and dataset._settings.verify.inputs == settings.verify.inputs
    return dataset if is_same else None


def real_samples(model: ir.Model, settings: Settings) -> Dataset:
    """The samples in `settings` that fit `model`. Within a build, those that it has read."""
    if dataset := samples_in_use(settings):
        return dataset
    copy, paths = model.clone(), sample_paths(settings.verify.inputs)
    return Dataset(lambda: copy, settings, lambda found: found.read(paths, reader_for(copy, {})))
