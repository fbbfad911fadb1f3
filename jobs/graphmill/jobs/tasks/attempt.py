"""One try at one file: fetch it, optimize it in a child, and publish the outcome."""

import hashlib
import shutil
from pathlib import Path
from posixpath import basename, dirname, join
from typing import Any

from graphmill.engine.model.external import data_files
from graphmill.engine.result import Cause, Cost, Result
from graphmill.jobs.redaction import redact
from graphmill.jobs.state.claim import Claim
from graphmill.jobs.state.queue import Commit, Failure
from graphmill.jobs.stores import Folder, open_source, open_store
from graphmill.jobs.tasks.isolation import Isolator, Setback, check_scratch
from graphmill.jobs.tasks.task import Task


class Outgrown(Exception):
    """With its external data, the model needs more memory than Ray admitted it for."""


class Attempt:
    def __init__(self, task: Task, claim: Claim, scratch: Path, isolator: Isolator) -> None:
        self.size_bytes = 0
        """The model with its external data, once that is known."""
        self._task, self._claim, self._scratch, self._isolator = task, claim, scratch, isolator
        self._terms = task.recipe.terms
        self._source, self._output = open_source(task.root), open_store(task.output)
        self._last = claim.record.commit
        self._read: dict[str, str] = {}
        self._local: dict[str, Path] = {}
        self._digest = ""
        self._written: dict[str, str] = {}

    def run(self, admitted_bytes: int) -> Commit:
        """Do the task, or raise Setback, OSError, Outgrown or ClaimLost."""
        try:
            self._fetch(admitted_bytes)
            if standing := self._standing_commit():
                self._check_source()
                return standing.model_copy(update={"read": self._read})
            result = None if self._task.companion else self._optimize()
        except Setback:
            self._check_source()  # a file that changes under its reader explains any fault
            raise
        if result is None:
            self._copy_source()
            return self._commit(Result(source=self._task.source, status="done"))
        self._check_source()
        if result.status == "failed":
            raise Reported(result)
        for file in result.files:
            self._publish(file, self._scratch / "out" / file)
        return self._commit(result)

    def fail(self, failure: Failure, result: Result | None = None) -> Commit:
        """Leave the output as `on_failure` says."""
        result = result or Result(source=self._task.source, status="failed")
        result.cause, result.error, result.files = failure.cause, failure.error, []
        copied = False
        if self._terms.on_failure == "copy" and failure.cause != Cause.SOURCE_CHANGED:
            try:
                if not self._digest:
                    self._fetch(None)
                self._copy_source()
                copied = True
            except (OSError, Setback) as error:
                result.error += f"; the source could not be copied either: {redact(str(error))}"
        if copied:
            return self._commit(result, self._written)
        last = {} if self._last is None or self._terms.on_failure == "omit" else self._last.written
        kept = {name: self._written.get(name, last[name]) for name in self._output.stamps(last)}
        return self._commit(result, kept)

    def _fetch(self, admitted_bytes: int | None) -> None:
        self.size_bytes, self._read, self._local = 0, {}, {}
        path = self._task.path
        self._stat(path)
        if not self._read[path]:
            raise Setback(Cause.SOURCE_CHANGED, f"{self._task.source} is gone")
        self._download(path)
        for name in self._external_data():
            self._stat(name)
        if admitted_bytes and self._task.memory_bytes(self.size_bytes) > admitted_bytes:
            raise Outgrown
        digest = hashlib.sha256()
        for name in filter(self._read.get, self._read):
            with self._download(name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        self._digest = digest.hexdigest()[:32]

    def _stat(self, name: str) -> None:
        entry = self._source.stat(name)
        self._read[name] = entry.stamp if entry else ""
        self.size_bytes += entry.size_bytes if entry else 0

    def _download(self, name: str) -> Path:
        if name not in self._local:
            if not isinstance(self._source, Folder):
                check_scratch(self.size_bytes, self._terms.limits)
            self._local[name] = self._source.fetch(name, self._scratch / "in")
        return self._local[name]

    def _external_data(self) -> list[str]:
        """Its names in the source. The engine refuses those outside the model's folder."""
        model = self._local[self._task.path]
        inside = [] if self._task.companion else data_files(model)
        names = {join(dirname(self._task.path), name) for name in inside}
        return sorted(names - {self._task.path})

    def _standing_commit(self) -> Commit | None:
        """The last commit, if the source was only touched or uploaded again."""
        if self._last is None or self._last.digest != self._digest:
            return None
        stale = self._task.why_again(self._last, self._output.stamps(self._last.written))
        return None if stale else self._last

    def _optimize(self) -> Result:
        settings = self._terms.settings().model_dump(mode="json")
        for kind in ("inputs", "libraries"):
            settings["verify"][kind] = [self._attachment(path) for path in settings["verify"][kind]]
        source, folder = self._local[self._task.path], self._scratch / "out"
        folder.mkdir()
        output = folder / basename(self._task.name)
        reply = self._call(
            call="optimize",
            source=str(source),
            output=str(output),
            settings=settings,
            versions=self._task.recipe.versions,
        )
        result = Result.model_validate(reply)
        result.source = self._task.source
        if self._terms.is_measured and result.status == "done":
            result.cost = self._measure(source=str(source), output=str(output), settings=settings)

        def shown(text: str | None) -> Any:
            return text and redact(text.replace(str(self._scratch / "in"), self._task.root))

        result.error = shown(result.error)
        result.verification_reason = shown(result.verification_reason)
        for report in result.passes:
            report.error, report.warnings = shown(report.error), [*map(shown, report.warnings)]
        return result

    def _measure(self, **request: Any) -> Cost:
        """In a child of its own, so that a crash or a limit costs the figures and not the model."""
        try:
            return Cost.model_validate(self._call(call="measure", **request))
        except Setback as setback:
            return Cost(problem=str(setback))

    def _attachment(self, path: str) -> str:
        attachment = self._task.recipe.attachments[path]
        store = open_source(attachment.root)
        if isinstance(store, Folder):
            return store.locate(attachment.name)
        folder = self._scratch / f"attached-{list(self._task.recipe.attachments).index(path)}"
        for name in attachment.files:
            store.fetch(name, folder)
        return str(folder / attachment.name)

    def _call(self, **request: Any) -> Any:
        return self._isolator.call(request, self._terms.limits, self._scratch, self._claim.check)

    def _check_source(self) -> None:
        if self._source.stamps(self._read) != {
            n: stamp for n, stamp in self._read.items() if stamp
        }:
            raise Setback(Cause.SOURCE_CHANGED, f"{self._task.source} changed while it was read")

    def _copy_source(self) -> None:
        folder = dirname(self._task.path)
        files = {name[len(folder) :].lstrip("/"): file for name, file in self._local.items()}
        if isinstance(self._source, Folder):  # read in place so far, where it may yet change
            check_scratch(self.size_bytes, self._terms.limits)
            for at, (name, file) in enumerate(files.items()):
                files[name] = shutil.copyfile(file, self._scratch / f"copy-{at}")
        self._check_source()
        if len(files) > 1:  # the data keeps its names, so the old model must not meet the new data
            self._claim.confirm()
            self._output.delete(self._task.name)
        for name in reversed(files):
            self._publish(name, files[name])
        self._mirror_empty_versions()

    def _mirror_empty_versions(self) -> None:
        """Triton wants a version folder beside an ensemble's configuration, though it is empty."""
        local = isinstance(self._source, Folder) and isinstance(self._output, Folder)
        if local and basename(self._task.name) == "config.pbtxt":
            for version in Path(self._task.source).parent.glob("[0-9]*/"):
                if version.is_dir() and not any(version.iterdir()):
                    Path(self._output.locate(self._task.name)).with_name(version.name).mkdir(
                        exist_ok=True
                    )

    def _publish(self, file: str, content: Path) -> None:
        name = join(dirname(self._task.name), file)
        self._claim.confirm()
        self._output.put(name, content, move=True)
        self._written |= self._output.stamps([name])

    def _commit(self, result: Result, written: dict[str, str] | None = None) -> Commit:
        written = self._written if written is None else written
        earlier = {**self._last.superseded, **self._last.written} if self._last else {}
        in_output = self._task.name in written and result.status == "done"
        result.output = self._output.locate(self._task.name) if in_output else None
        return Commit(
            result=result,
            run=self._claim.record.run,
            recipe=self._task.recipe.digest,
            allowance=self._task.recipe.allowance,
            read=self._read,
            digest=self._digest,
            written=written,
            superseded={n: s for n, s in (earlier | self._written).items() if n not in written},
        )


class Reported(Setback):
    """The engine failed the model, and has figures about it."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.cause or Cause.INTERNAL, result.error or "")
        self.result = result
