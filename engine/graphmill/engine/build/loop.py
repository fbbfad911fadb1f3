"""The build: each phase makes a candidate from the last accepted one, and gates judge it."""

import hashlib
import pickle
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from graphmill.engine.build.candidate import Candidate
from graphmill.engine.build.making import make_candidate
from graphmill.engine.build.source import OpenedSource
from graphmill.engine.errors import UnverifiedError, WrongResultError
from graphmill.engine.files import atomic_write
from graphmill.engine.gates.latency import gain_of_lossy, refuse_unless_faster_than_exact
from graphmill.engine.gates.panel import goal_gates, judge, required_gates
from graphmill.engine.gates.trial import Trial
from graphmill.engine.passes.chain import Chain
from graphmill.engine.passes.context import Retries
from graphmill.engine.passes.registry import Gate
from graphmill.engine.result import Judgement
from graphmill.engine.settings import LATER_SETTINGS

MAX_TRIES = 6
"""Candidates that one phase may offer to the gates."""
_MOST_FREE_GAIN = 1.3
"""What lowering alone can be hoped to gain. Some CPUs gain less than that from int8."""


@dataclass
class Build:
    """One run of the loop. What it has made and heard remains if it fails."""

    source: OpenedSource
    name: str
    """The file name that every candidate has."""
    folder: Path
    shared: Path | None = None
    """Where a model's variants keep the exact candidates that they have in common."""
    gates: Sequence[Gate] = ()
    """The caller's own, beside those in the settings."""
    made: list[Candidate] = field(default_factory=list)
    """Each phase's last try, whether or not it was accepted."""
    dropped: list[Candidate] = field(default_factory=list)
    """Tries that lost to another of the same phase. The faults that they showed are reported."""
    judgements: list[Judgement] = field(default_factory=list)
    lineage: list[Candidate] = field(default_factory=list)
    """The accepted candidates, each made from the one before."""
    _memo: dict[str, Any] = field(default_factory=dict)

    def run(self, chains: Sequence[Chain]) -> None:
        """Leave the candidate to publish at the end of `lineage`."""
        exact, *later = chains
        self._run_phase(exact)
        if not self.lineage:
            self._start_from_source(exact)
        for chain in (chain for chain in later if chain.phase != "plan"):
            if chain.phase == "lower" and self._is_loss_in_doubt(chain):
                self._lower_both(chain)
            else:
                self._run_phase(chain)
        # Timing two float models takes the most memory of all, so it waits until it is needed.
        if len(self.lineage) == 1 and self.lineage[0] is self.made[0]:
            trial = self._trial(self.lineage.pop(), exact)
            if self._passes(trial, goal_gates(trial)):
                self.lineage.append(self.made[0])
            else:
                self._start_from_source(exact)
        for chain in (chain for chain in later if chain.phase == "plan"):
            self._run_phase(chain)

    def _run_phase(self, chain: Chain) -> None:
        """Make candidates until the gates accept one, or the phase has no other to offer."""
        retries, earlier = Retries(), len(self.made)
        is_optional = chain.phase in ("lossy", "lower")
        for _ in range(MAX_TRIES):
            retries.is_offered = False
            self.made[earlier:] = [candidate := self._make(chain, retries)]
            is_refusal = isinstance(candidate.error, WrongResultError | UnverifiedError)
            if candidate.error and (chain.settings.strict or not (is_optional and is_refusal)):
                raise candidate.error
            if is_optional and not (candidate.is_edited or candidate.error):
                return
            trial = self._trial(candidate, chain)
            gates = required_gates(trial, self.gates, with_goal=is_optional)
            if self._passes(trial, gates):
                self.lineage.append(candidate)
                return
            if any(step.phase == "plan" for step in chain.passes):  # no other candidate has it
                refusal = self.judgements[-1]
                raise WrongResultError(
                    f"the {refusal.gate} gate refused the plan: {refusal.reason}"
                )
            if not (is_optional and retries.is_offered) or candidate.error:
                return
            shutil.rmtree(candidate.path.parent)
            retries.refusals.append(self.judgements[-1])

    def _is_loss_in_doubt(self, lower: Chain) -> bool:
        """Whether the lossy candidate gained so little that faster forms alone might match it."""
        is_lossy = lower.settings.goal == "latency" and self.lineage[-1].phase == "lossy"
        return is_lossy and gain_of_lossy(self.judgements) < _MOST_FREE_GAIN

    def _lower_both(self, lower: Chain) -> None:
        """Lower the lossy candidate and the exact one, and spend accuracy only for more speed."""
        exact = replace(
            self, made=[*self.made], judgements=[*self.judgements], lineage=self.lineage[:1]
        )
        self._run_phase(lower)
        exact._run_phase(lower)
        dropped, trial = exact.made[-1], self._trial(self.lineage[-1], lower)
        if exact.lineage[-1].phase == "lower" and (
            refusal := refuse_unless_faster_than_exact(trial, exact.lineage[-1].path)
        ):
            dropped, self.made, self.lineage = self.made[-1], exact.made, exact.lineage
            self.judgements = [*exact.judgements, refusal]
        self.dropped.append(dropped)

    def _start_from_source(self, exact: Chain) -> None:
        """Go on with the source, changed only by the edits that the user asked for."""
        candidate = self._make(exact.without(*(step.name for step in exact.passes)))
        self.made.append(candidate)
        if candidate.error:
            raise candidate.error
        self.lineage.append(candidate)

    def _trial(self, candidate: Candidate, chain: Chain) -> Trial:
        paths = [self.source.reference, *(made.path for made in self.lineage)]
        return Trial(
            source=paths[0],
            exact=paths[1] if self.lineage else candidate.path,
            baseline=paths[-1],
            candidate=candidate.path,
            phase=chain.phase,
            settings=chain.settings,
            registry=chain.registry,
            has_lossy_parent=any(made.phase == "lossy" for made in self.lineage),
            memo=self._memo,
            _unsupported=candidate.unsupported,
            _is_edited=candidate.is_edited,
            _difference=str(candidate.error or ""),
            _shape_change=candidate.shape_change,
        )

    def _passes(self, trial: Trial, gates: Sequence[Gate]) -> bool:
        self.judgements += (heard := judge(trial, gates))
        return all(judgement.passed for judgement in heard)

    def _make(self, chain: Chain, retries: Retries | None = None) -> Candidate:
        if self.lineage:
            last, path = self.lineage[-1], self._new_path(self.folder)
            return make_candidate(chain, last.path, last.path, path, retries, last.output_shapes)
        source, reference = self.source.path, self.source.reference
        if self.shared is None:
            return make_candidate(chain, source, reference, self._new_path(self.folder))
        if (note := self.shared / f"{self._exact_key(chain)}.pickle").exists():
            candidate: Candidate = pickle.loads(note.read_bytes())
            # Emitted files are named after their model, and may name it inside.
            if candidate.path.name == self.name or not candidate.emitted:
                return candidate
        candidate = make_candidate(chain, source, reference, self._new_path(self.shared))
        if not candidate.error:
            with atomic_write(note) as draft:
                draft.write_bytes(pickle.dumps(candidate))
        return candidate

    def _new_path(self, folder: Path) -> Path:
        return Path(tempfile.mkdtemp(dir=folder), self.name)

    def _exact_key(self, chain: Chain) -> str:
        """Stands for all that decides the exact candidate. Later phases' settings do not."""
        stages = [
            ([(s.name, o) for s, o in stage.steps], stage.max_rounds) for stage in chain.stages
        ]
        settings = chain.settings.model_dump(exclude=LATER_SETTINGS)
        facts = self.source.path, stages, settings, chain.target, chain.settings.goal == "exact"
        return hashlib.sha256(repr(facts).encode()).hexdigest()
