"""The long-lived process: a thread for each job file, and one HTTP server."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphmill.engine.errors import ConfigError
from graphmill.jobs.metrics.families import Families
from graphmill.jobs.metrics.server import serving
from graphmill.jobs.service.schedule.log import Log
from graphmill.jobs.service.schedule.watch import Watch


def keep_schedules(
    paths: Sequence[Path], listen: str, address: str | None, stop: threading.Event
) -> None:
    """Fire each job at its times until `stop`. Raises ConfigError if no file can be used."""
    families, names = Families(), dict[str, Path]()
    watches = [Watch(path, address, families, names) for path in dict.fromkeys(paths)]
    for watch in watches:
        watch.reread()
    if not any(watch.job for watch in watches):
        raise ConfigError("there is no job to schedule")

    def health() -> dict[str, Any]:
        jobs = [watch.health() for watch in watches]
        return {"healthy": all(job["alive"] for job in jobs), "jobs": jobs}

    with serving(listen, families.registry, health) as url:
        Log("scheduler").noted(f"serving {url}/metrics and {url}/healthz")
        threads = [threading.Thread(target=w.keep, args=(stop,), daemon=True) for w in watches]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
