"""Made-up results of runs, for whatever only reads them."""

import random

from graphmill.engine.result import Cost, Judgement, PassReport, Timing
from graphmill.jobs.state.runs import ModelResult, Run

_OPERATORS = [f"Operator{n}" for n in range(24)]


def done(name, **changes):
    fold = PassReport(name="fold", seconds=0.5, nodes_removed=4, rewrites={"mul-one": 4})
    values = {
        "name": name,
        "source": f"/models/{name}",
        "output": f"/out/{name}",
        "status": "done",
        "verification": "verified",
        "coverage": 1.0,
        "attempts": 1,
        "digest": "d",
        "nodes_before": 10,
        "nodes_after": 6,
        "bytes_before": 2000,
        "bytes_after": 1500,
        "operators_before": {"Mul": 4, "Relu": 6},
        "operators_after": {"Relu": 6},
        "passes": [fold],
        "seconds": 2.0,
    }
    return ModelResult(**values | changes)


def measured(name, before_s, after_s, noise=0.05, loss=None, more=(), **changes):
    """A model with its cost; with a `loss`, a lossy one, with any `more` evidence."""
    ratio = before_s / after_s
    bound = {"speedup_low": ratio * (1 - noise), "speedup_high": ratio * (1 + noise)}
    timing = Timing(workload="sample", before_s=before_s, after_s=after_s, **bound)
    cost = Cost(timings=[timing], peak_bytes_before=200_000_000, peak_bytes_after=150_000_000)
    if loss is not None:
        cosine = {"output": "y", "measure": "cosine", "unit": "", "limit": 0.99, "loss": loss}
        measures = [cosine | {"value": 1 - loss / 2, "bound": 1 - loss}]
        found = {"loss": loss, "budget": 0.01, "samples": 24, "measures": measures}
        gate = Judgement(passed=True, gate="accuracy", phase="lossy", evidence=found | dict(more))
        changes |= {"verification": "approximate", "published": "lossy", "gates": [gate]}
    return done(name, cost=cost, **changes)


def cached(name, **changes):
    return done(name, status="cached", attempts=0, **changes)


def failed(name, cause="bad_model", error="the file is truncated", **changes):
    values = {"source": f"/models/{name}", "status": "failed", "attempts": 1} | changes
    return ModelResult(name=name, cause=cause, error=error, **values)


def run_of(*models, at=1_800_000_000.0, output="/out", **more):
    times = {"started_at": at - 90, "finished_at": at}
    return Run(id=f"r{at:.0f}", output=output, models=list(models), **times, **more)


def large_runs(count):
    """Two nights of a fleet whose models have about as much to tell as exported transformers."""
    rng, before, after = random.Random(0), [], []
    for n in range(count):
        name = f"team-{n % 40}/{rng.choice(['ranker', 'encoder', 'vision'])}-{n}/1/model.onnx"
        old = {op: rng.randint(1, 200) for op in _OPERATORS}
        new = {op: rng.randint(0, times) for op, times in old.items()}
        rules = {f"rule-{rule}": rng.randint(1, 99) for rule in rng.sample(range(80), 15)}
        size_bytes = int(10 ** rng.uniform(5, 9))
        figures = {
            "operators_before": old,
            "operators_after": new,
            "nodes_before": sum(old.values()),
            "nodes_after": sum(new.values()),
            "bytes_before": size_bytes,
            "bytes_after": int(size_bytes * rng.uniform(0.9, 1)),
            "seconds": rng.uniform(0.2, 60),
            "passes": [PassReport(name="fold", seconds=rng.random(), rewrites=rules)],
        }
        if n % 50 == 1:
            reason = "the source runs on no input that was tried"
            figures |= {"verification": "unverified", "verification_reason": reason}
        if n % 97:
            before.append(done(name, **figures))
        if n % 250 == 7:
            after.append(failed(name))
        elif n % 3000 == 8:
            after.append(failed(name, "timeout", "still running after 3600 s"))
        else:
            after.append((cached if n % 97 else done)(name, **figures))
    return run_of(*before), run_of(*after, at=1_800_086_400.0)
