"""One try at one model: fetch it, optimize it in a child, and hand the outcome to the mirror."""

import stat
import tempfile
from functools import partial, reduce
from operator import and_
from pathlib import Path
from posixpath import basename, dirname, join
from typing import Any

from graphmill.engine.errors import ConfigError
from graphmill.engine.model.external import names_after
from graphmill.engine.result import Cause, Result, unmeasured_result
from graphmill.jobs.mirror.configurations import check_configurations
from graphmill.jobs.mirror.content import Bundle
from graphmill.jobs.mirror.delivery import Registration, open_delivery
from graphmill.jobs.mirror.ownership import Foreign
from graphmill.jobs.mirror.source import (
    SourceChanged,
    SourceFiles,
    check_companions,
    fetch_companion,
)
from graphmill.jobs.planning.task import Task
from graphmill.jobs.redaction import redact
from graphmill.jobs.state.claim import Claim
from graphmill.jobs.state.history import Holdings
from graphmill.jobs.state.queue import Commit, Failure, Queue
from graphmill.jobs.state.stored import digest_of
from graphmill.jobs.stores import Folder, open_source
from graphmill.jobs.worker.isolation import Isolator, Setback, check_scratch

_TOO_COSTLY_TO_RUN = (Cause.TOO_LARGE, Cause.MEMORY, Cause.TIMEOUT)


class Outgrown(Exception):
    """With its external data, the model needs more memory than Ray admitted it for."""


class Reported(Setback):
    """The engine failed the model, and has figures about it."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.cause or Cause.INTERNAL, result.error or "")
        self.result = result


class Workspace:
    """What the variants of one model share on a worker: its files, samples and exact phase."""

    def __init__(self, task: Task, scratch: Path) -> None:
        self.scratch, self.source = scratch, SourceFiles(task.origin, scratch)
        self.exact_phase = self.new_folder() if task.followers else None
        self._samples: dict[str, tuple[list[str], str]] = {}

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def samples(self, task: Task) -> tuple[list[str], str]:
        """The local paths of the samples that were found by convention, and their digest."""
        if not task.samples:
            return [], ""
        if task.samples.stamp not in self._samples:
            self._samples[task.samples.stamp] = task.samples.fetch(
                self.new_folder(), self.source.path.parent
            )
        return self._samples[task.samples.stamp]

    def settings(self, task: Task) -> dict[str, Any]:
        """The task's settings as JSON data, with local paths."""
        local = partial(self._attachment, task)
        settings = task.recipe.terms.settings().model_dump(mode="json")
        for kind in ("inputs", "libraries"):
            settings["verify"][kind] = [local(path) for path in settings["verify"][kind]]
        for (owner, name), given in task.recipe.option_files.items():
            settings["options"][owner][name] = (
                local(given) if isinstance(given, str) else [*map(local, given)]
            )
        return settings

    def _attachment(self, task: Task, path: str) -> str:
        """The local path of a file or folder that the settings name."""
        attachment = task.recipe.attachments[path]
        folder = self.scratch / f"attached-{digest_of(path)}"
        for name, content in attachment.content.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        if attachment.content:
            return str(folder / attachment.name)
        store = open_source(attachment.root)
        if isinstance(store, Folder):
            return store.locate(attachment.name)
        for name in (name for name in attachment.files if not (folder / name).exists()):
            store.fetch(name, folder)
        return str(folder / attachment.name)


class Attempt:
    """Its two methods return the changes that finish the task's record."""

    def __init__(self, task: Task, claim: Claim, space: Workspace, isolator: Isolator) -> None:
        self._task, self._claim, self._space, self._isolator = task, claim, space, isolator
        self._terms, self._source = task.recipe.terms, space.source
        self._delivery = open_delivery(
            task.output, Queue(task.state), claim, task.policy, space.scratch
        )
        self._samples_digest = ""
        self._obstacles: dict[str, str] = {}

    def run(self, admitted_bytes: int) -> dict[str, Any]:
        """Do the task, or raise Setback, OSError, Outgrown or ClaimLost."""
        try:
            try:
                return self._run(admitted_bytes)
            except Setback:
                self._source.check()  # a file that changes under its reader explains any fault
                raise
        except SourceChanged as error:
            raise Setback(Cause.SOURCE_CHANGED, str(error)) from None
        except Foreign as error:
            self._obstacles = error.stamps
            raise Setback(Cause.FOREIGN_OUTPUT, str(error)) from None
        except ConfigError as error:
            raise Setback(Cause.CONFIG, str(error)) from None

    def fail(self, failure: Failure, result: Result | None = None) -> dict[str, Any]:
        """Leave the output as `on_failure` says."""
        if self._claim.record.holdings.pinned:
            return {}
        result = result or Result(source=self._task.source, status="failed")
        result.cause, result.error, result.files = failure.cause, failure.error, []
        policy = "keep" if failure.cause == Cause.FOREIGN_OUTPUT else self._terms.on_failure
        if policy == "copy" and failure.cause != Cause.SOURCE_CHANGED:
            try:
                return self._deliver(result, self._copy_of_source(failure.cause))
            except (OSError, Setback, SourceChanged, Foreign) as error:
                result.error += f"; the source was not copied either: {redact(str(error))}"
        holdings = self._delivery.withdraw() if policy == "omit" else self._delivery.keep()
        return self._finish(result, holdings)

    def _run(self, admitted_bytes: int) -> dict[str, Any]:
        if self._claim.record.holdings.pinned:  # since the run was planned
            return {}
        self._fetch(admitted_bytes)
        inputs, self._samples_digest = self._space.samples(self._task)
        holdings, stamps = self._delivery.look()
        last = self._claim.record.commit
        record = self._claim.record.model_copy(update={"holdings": holdings})
        if last and not self._task.why_again(record, stamps):
            before = (last.digest, last.samples_digest, last.modes)
            if before == (self._source.digest, self._samples_digest, self._source.modes):
                self._source.check()  # it was only touched, or uploaded again
                return {"commit": last.model_copy(update=self._stamps()), "holdings": holdings}
        if self._claim.record.setback:  # perhaps for this reason, which would only recur
            check_companions(self._task.origin.root, self._task.companion_stamps)
        folder = self._space.new_folder()
        result = self._optimize(folder, inputs)
        self._source.check()
        if result.status == "failed":
            raise Reported(result)
        self._copy_modes(folder, result.files)
        above = dirname(self._task.origin.target)
        paths = {join(above, file): folder / file for file in result.files}
        return self._deliver(result, self._fit_configurations(result, paths) | paths)

    def _fit_configurations(self, result: Result, paths: dict[str, Path]) -> dict[str, Path]:
        """Check the result against its server's files, and return any that had to be rewritten."""
        task, files = self._task, dict[str, Path]()
        for origin in task.configurations:
            files |= fetch_companion(origin, self._space.new_folder())[0].paths
        if not files:
            return {}
        before, after = self._call(
            call="interfaces",
            models=[str(self._source.path), str(paths[task.origin.target])],
            libraries=self._space.settings(task)["verify"]["libraries"],
        )
        is_registry = isinstance(self._delivery, Registration)
        warnings = check_configurations(task.origin.target, files, before, after, is_registry)
        for report in result.passes[:1]:
            report.warnings += warnings
        return files if is_registry and before != after else {}

    def _fetch(self, admitted_bytes: int | None) -> None:
        def admit(size_bytes: int) -> None:
            if admitted_bytes and self._task.memory_bytes(size_bytes) > admitted_bytes:
                raise Outgrown
            if not self._source.is_local:
                check_scratch(size_bytes, self._terms.limits)

        if not self._source.digest:
            self._source.fetch(admit)
        admit(self._source.size_bytes)

    def _optimize(self, folder: Path, found_inputs: list[str]) -> Result:
        settings, shared = self._space.settings(self._task), self._space.exact_phase
        settings["verify"]["inputs"] += found_inputs
        output = folder / basename(self._task.origin.target)
        request = {"source": str(self._source.path), "output": str(output), "settings": settings}
        receipt = folder.with_name(f"{folder.name}.json")
        request |= {"shared": shared and str(shared), "receipt": str(receipt)}
        try:
            reply = self._call(call="optimize", versions=self._task.recipe.versions, **request)
            result = Result.model_validate(reply)
        except Setback as setback:  # while measuring, it costs the figures and not the model
            unmeasured = unmeasured_result(receipt, str(setback))
            if not unmeasured or setback.failure.cause == Cause.SCRATCH:
                raise
            result = unmeasured
        result.source = self._task.source
        result.error = self._shown(result.error)
        result.verification_reason = self._shown(result.verification_reason)
        for report in result.passes:
            report.error = self._shown(report.error)
            report.warnings = [*map(self._shown, report.warnings)]
        return result

    def _shown(self, text: str | None) -> Any:
        """A message with the source's own location in place of our download's."""
        download = str(self._space.scratch / "in")
        return text and redact(text.replace(download, self._task.origin.root))

    def _call(self, **request: Any) -> Any:
        limits, scratch = self._terms.limits, self._space.scratch
        return self._isolator.call(request, limits, scratch, self._claim.check)

    def _copy_modes(self, folder: Path, files: list[str]) -> None:
        """Give the graph and each data file its source's mode. Plans get the strictest one."""
        if modes := self._source.modes:
            origin = self._task.origin
            data = names_after([*self._source.data], basename(origin.path), files[-1])
            by_name = dict(zip([files[-1], *data], modes, strict=True))
            for file in files:
                (folder / file).chmod(by_name.get(file, reduce(and_, modes)) | stat.S_IRUSR)

    def _copy_of_source(self, cause: str) -> dict[str, Path]:
        self._fetch(None)
        request = {"source": str(self._source.path), "settings": self._space.settings(self._task)}
        if problem := self._call(
            call="try_loading", run=cause not in _TOO_COSTLY_TO_RUN, **request
        ):
            raise Setback(
                Cause.BAD_MODEL, "it does not load" if cause == Cause.BAD_MODEL else problem
            )
        check_scratch(self._source.size_bytes, self._terms.limits)
        return self._source.copies(self._task.origin.target)

    def _deliver(self, result: Result, paths: dict[str, Path]) -> dict[str, Any]:
        task, is_done = self._task, result.status == "done"
        check_companions(task.origin.root, task.companion_stamps)
        paths = self._delivery.settle_names(paths, self._source.has_file)
        if is_done:
            folder = dirname(task.origin.target)
            result.output = f"{task.output.rstrip('/')}/{task.origin.target}"
            result.files = [name.removeprefix(folder).lstrip("/") for name in paths]
        bundle = Bundle.of(paths, "optimized" if is_done else "source", self._source.digest, result)
        made = bundle.version.replace(recipe=task.recipe.digest, settings=task.recipe.settings)
        bundle = Bundle(made, paths)
        if task.is_staged:
            holdings = self._delivery.stage(bundle)
        else:
            data = {f"{task.origin.root.rstrip('/')}/{name}" for name in self._source.read}
            companions = {
                n: origin for n, origin in task.companions.items() if origin.source not in data
            }
            holdings = self._delivery.publish(bundle, result, companions, task.displaces)
        return self._finish(result, holdings, bundle.version.fingerprint)

    def _stamps(self) -> dict[str, Any]:
        return {
            "read": self._source.read,
            "samples_stamp": self._task.samples_stamp,
            "planned_at": self._task.planned_at,
        }

    def _finish(self, result: Result, holdings: Holdings, fingerprint: str = "") -> dict[str, Any]:
        if result.status != "done":
            result.output, result.files = None, []
        commit = Commit(
            result=result,
            run=self._claim.record.run,
            recipe=self._task.recipe.digest,
            allowance=self._task.recipe.allowance,
            digest=self._source.digest,
            modes=self._source.modes,
            samples_digest=self._samples_digest,
            fingerprint=fingerprint,
            obstacles=self._obstacles,
            **self._stamps(),
        )
        return {"commit": commit, "holdings": holdings}
