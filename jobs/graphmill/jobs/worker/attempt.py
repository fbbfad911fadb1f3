"""One try at one model: fetch it, optimize it in a child, and hand the outcome to the mirror."""

import stat
from functools import partial, reduce
from io import UnsupportedOperation
from operator import and_
from pathlib import Path
from posixpath import basename, dirname, join
from typing import Any

from graphmill.engine.errors import ConfigError
from graphmill.engine.model.external import names_after
from graphmill.engine.result import Cause, Result, unmeasured_result
from graphmill.jobs.mirror.configurations import check_configurations
from graphmill.jobs.mirror.content import Archive, Bundle
from graphmill.jobs.mirror.delivery import fetch_served, open_delivery
from graphmill.jobs.mirror.ownership import ForeignFiles
from graphmill.jobs.mirror.registration import Registration
from graphmill.jobs.mirror.source import (
    SourceChanged,
    check_companions,
    fetch_companion,
)
from graphmill.jobs.planning.task import Task
from graphmill.jobs.redaction import redact
from graphmill.jobs.spec.job import OnFailure
from graphmill.jobs.state.claim import Claim
from graphmill.jobs.state.history import OwnedFiles, Version
from graphmill.jobs.state.queue import Alarms, Commit, Failure, Queue
from graphmill.jobs.worker.isolation import AttemptFailed, Isolator, check_scratch
from graphmill.jobs.worker.pipeline import PipelineWork
from graphmill.jobs.worker.served import (
    Recheck,
    ServedResult,
    alarms_of,
    refuse_unrecorded_loss,
)
from graphmill.jobs.worker.workspace import Workspace

_TOO_COSTLY_TO_RUN = (Cause.TOO_LARGE, Cause.MEMORY, Cause.TIMEOUT)


class NeedsMoreMemory(Exception):
    """With its external data, the model needs more memory than Ray admitted it for."""


class ModelFailed(AttemptFailed):
    """The build ran to its end, and returned a failed result with its figures."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.cause or Cause.INTERNAL, result.error or "")
        self.result = result


class Attempt:
    """One attempt at a task. `run` and `fail` return the changes that finish its record."""

    def __init__(
        self,
        task: Task,
        claim: Claim,
        space: Workspace,
        isolator: Isolator,
        pipeline: PipelineWork | None = None,
    ) -> None:
        self._pipeline = pipeline
        self._task, self._claim, self._space, self._isolator = task, claim, space, isolator
        self._terms, self._source = task.recipe.terms, space.source
        self._delivery = open_delivery(
            task.output, Queue(task.state), claim, task.policy, space.scratch
        )
        self._samples_digest = ""
        self._obstacles: dict[str, str] = {}
        self._served: ServedResult | None = None

    def run(self, admitted_bytes: int) -> dict[str, Any]:
        """Do the task, or raise AttemptFailed, OSError, NeedsMoreMemory or ClaimLost."""
        try:
            try:
                return self._run(admitted_bytes)
            except AttemptFailed:
                self._source.check()  # a source that changed while it was read is the real cause
                raise
        except SourceChanged as error:
            raise AttemptFailed(Cause.SOURCE_CHANGED, str(error)) from None
        except ForeignFiles as error:
            self._obstacles = error.stamps
            raise AttemptFailed(Cause.FOREIGN_OUTPUT, str(error)) from None
        except ConfigError as error:
            raise AttemptFailed(Cause.CONFIG, str(error)) from None

    def fail(self, failure: Failure, result: Result | None = None) -> dict[str, Any]:
        """Leave the output as `on_failure` says."""
        if self._claim.record.holdings.pinned:
            return {}
        result = result or Result(source=self._task.source, status="failed")
        result.cause, result.error, result.files = failure.cause, failure.error, []
        policy = "keep" if failure.cause == Cause.FOREIGN_OUTPUT else self._failure_policy()
        if policy == "copy" and failure.cause != Cause.SOURCE_CHANGED:
            try:
                return self._deliver(result, self._copy_of_source(failure.cause))
            except (OSError, AttemptFailed, SourceChanged, ForeignFiles) as error:
                result.error += f"; the source was not copied either: {redact(str(error))}"
        holdings = self._delivery.withdraw() if policy == "omit" else self._delivery.keep()
        return self._finish(result, holdings)

    def _failure_policy(self) -> OnFailure:
        """Apply `on_failure`, but keep a served result that passes, and remove one that fails."""
        policy, holdings = self._terms.on_failure, self._claim.record.holdings
        if self._pipeline and self._pipeline.has_drifted:
            return "copy" if policy == "keep" else policy
        if not (self._served or (holdings.current and policy != "keep")):
            return policy
        try:
            if not self._served:
                self._fetch(None)
                self._served = self._find_served(*self._delivery.look())
            if self._served and self._served.is_suspect:
                self._served.rechecked()
        except (OSError, SourceChanged):
            if not self._served:  # the source is out of reach, and may not have changed
                return "keep"
        except (AttemptFailed, ForeignFiles, ConfigError):
            pass
        if not (served := self._served):
            return policy
        if served.has_failed:
            return "copy" if policy == "keep" else policy
        has_passed = served.recheck and served.recheck.passed
        return policy if served.is_suspect and not has_passed else "keep"

    def _run(self, admitted_bytes: int) -> dict[str, Any]:
        if self._claim.record.holdings.pinned:  # since the run was planned
            return {}
        self._fetch(admitted_bytes)
        digest = self._space.samples(self._task)[1]
        pipeline = self._pipeline
        self._samples_digest = pipeline.digest if pipeline else digest + self._task.recipe.inputs
        holdings, stamps = self._delivery.look()
        last = self._claim.record.commit
        record = self._claim.record.model_copy(update={"holdings": holdings})
        if last and not self._task.why_again(record, stamps):
            before = (last.digest, last.samples_digest, last.modes)
            if before == (self._source.digest, self._samples_digest, self._source.modes):
                self._source.check()  # it was only touched, or uploaded again
                return {"commit": last.model_copy(update=self._stamps()), "holdings": holdings}
        self._served = served = self._find_served(holdings, stamps)
        if served and self._stays(served):
            return self._keep(served, holdings)
        if self._claim.record.setback:  # if a companion changed, do not build again in vain
            check_companions(self._task.origin.root, self._task.companion_stamps)
        result, folder = (
            pipeline.result_of(self._task, self._call) if pipeline else self._optimize()
        )
        self._name_the_source(result)
        self._source.check()
        if result.status == "failed":
            raise ModelFailed(result)
        self._copy_modes(folder, result.files)
        above = dirname(self._task.origin.target)
        paths = {join(above, file): folder / file for file in result.files}
        paths = self._fit_configurations(result, paths) | paths
        if served and self._stays(served, result):
            return self._keep(served, holdings)
        if served and not self._task.force:
            served.require_samples()
        if not holdings.current and not self._task.adopt:
            refuse_unrecorded_loss(self._task, result, paths)
        Archive(Queue(self._task.state)).keep_reproducers(
            record, result, self._task.is_state_private
        )
        return self._deliver(result, paths)

    def _stays(self, served: ServedResult, built: Result | None = None) -> bool:
        """Whether to keep the served result: without a build, or in place of the one `built`."""
        if not (pipeline := self._pipeline):
            return served.is_better_than(built) if built else served.needs_no_build()
        stays = (pipeline.is_served_better if built else pipeline.needs_no_build)(self._call)
        if stays or pipeline.has_drifted:
            served.rechecked()  # each file takes the pipeline's verdict for its alarms
        return stays

    def _find_served(self, holdings: OwnedFiles, stamps: dict[str, str]) -> ServedResult | None:
        """The result that the output holds, if it is whole and is what the task asks for."""
        task, last, version = self._task, self._claim.record.commit, holdings.current
        if not (version and version.kind == "optimized" and (result := version.result)):
            return None
        if last and last.fingerprint == version.fingerprint and last.result.status == "done":
            result = last.result  # with the passes' reports
        is_asked_for = version.settings == task.recipe.settings or (
            not version.settings and task.recipe.is_lossy and result.goal == self._terms.goal
        )
        same_modes = not (last and last.modes) or last.modes == self._source.modes
        if holdings.writing or version.source_digest != self._source.digest:
            return None
        if not (version.is_intact(stamps) and is_asked_for and same_modes):
            return None
        alarms = last.alarms if last else Alarms()
        return ServedResult(task, version, result, alarms, partial(self._recheck, version))

    def _recheck(self, version: Version) -> Recheck:
        if self._pipeline:
            return self._pipeline.recheck(self._call)
        task = self._task
        try:
            served = fetch_served(
                task.output, task.origin.target, version, self._space.new_folder()
            )
        except UnsupportedOperation as error:
            return Recheck(None, str(error))
        reply = self._call(
            call="recheck",
            source=str(self._source.path),
            served=str(served),
            settings=self._space.settings_with_samples(task),
            is_lossy=version.result and version.result.is_lossy,
            may_be_lossy=self._task.recipe.is_lossy,
        )
        if isinstance(reply, str):
            raise AttemptFailed(Cause.CONFIG, self._shown(reply))
        recheck = Recheck(*reply)
        return recheck._replace(reason=self._shown(recheck.reason))

    def _keep(self, served: ServedResult, holdings: OwnedFiles) -> dict[str, Any]:
        """Finish with the served result, which then counts as cached."""
        self._source.check()
        recipe, recheck = self._task.recipe, served.recheck or Recheck(True)
        result = served.result.model_copy(update={"rejected_samples": recheck.rejected})
        version = served.version.replace(recipe=recipe.digest, settings=recipe.settings)
        holdings = holdings.replace(current=version, staged=None)
        unchecked = None if recheck.passed else recheck.reason
        alarms = Alarms(lost_saving=served.alarms.lost_saving, unchecked=unchecked)
        commit = self._finish(result, holdings, version.fingerprint)["commit"]
        return {"commit": commit.replace(run="", alarms=alarms), "holdings": holdings}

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
                raise NeedsMoreMemory
            if not self._source.is_local:
                check_scratch(size_bytes, self._terms.limits)

        if self._pipeline:
            self._pipeline.fetch(admit)
        elif not self._source.digest:
            self._source.fetch(admit)
        admit((self._pipeline or self._source).size_bytes)

    def _optimize(self) -> tuple[Result, Path]:
        """The result, and the folder that holds its files."""
        folder = self._space.new_folder()
        settings, shared = self._space.settings_with_samples(self._task), self._space.exact_phase
        output = folder / basename(self._task.origin.target)
        request: dict[str, Any] = {
            "source": str(self._source.path),
            "output": str(output),
            "settings": settings,
        }
        receipt = folder.with_name(f"{folder.name}.json")
        request |= {"shared": shared and str(shared), "receipt": str(receipt)}
        request |= {"faults": str(self._space.new_folder())}
        try:
            reply = self._call(call="optimize", versions=self._task.recipe.versions, **request)
            result = Result.model_validate(reply)
        except AttemptFailed as setback:  # a failure while measuring loses only the figures
            unmeasured = unmeasured_result(receipt, str(setback))
            if not unmeasured or setback.failure.cause == Cause.SCRATCH:
                raise
            result = unmeasured
        return result, folder

    def _name_the_source(self, result: Result) -> None:
        result.source = self._task.source
        result.error = self._shown(result.error)
        result.verification_reason = self._shown(result.verification_reason)
        for report in result.passes:
            report.error = self._shown(report.error)
            report.warnings = [*map(self._shown, report.warnings)]

    def _shown(self, text: str | None) -> Any:
        """A message with the source's own location in place of our download's."""
        download = str(self._space.scratch / "in")
        return text and redact(text.replace(download, self._task.origin.root))

    def _call(self, **request: Any) -> Any:
        limits, scratch = self._terms.limits, self._space.scratch
        if pipeline := self._task.pipeline:  # one call does the work of all its files
            limits = limits.model_copy(update={"time": limits.time * len(pipeline.parts)})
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
            raise AttemptFailed(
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
        alarms = alarms_of(task, result, self._claim.record, self._served)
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
        return self._finish(result, holdings, bundle.version.fingerprint, alarms)

    def _stamps(self) -> dict[str, Any]:
        return {
            "read": self._source.read,
            "samples_stamp": self._task.samples_stamp,
            "planned_at": self._task.planned_at,
        }

    def _finish(
        self,
        result: Result,
        holdings: OwnedFiles,
        fingerprint: str = "",
        alarms: Alarms | None = None,
    ) -> dict[str, Any]:
        last = self._claim.record.commit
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
            alarms=alarms or Alarms(lost_saving=last.alarms.lost_saving if last else None),
            **self._stamps(),
        )
        return {"commit": commit, "holdings": holdings}
