"""The process that starts a private Ray, and kills all of it once the driver is gone.

Ray then has a process group and a home folder of its own. So a signal to the driver's group does
not stop Ray while the driver still needs it, and nothing outlives a driver that is killed.
"""

import logging
import os
import shutil
import signal
import site
import tempfile
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from graphmill.jobs.executors import machine
from graphmill.jobs.scratch import scratch_folder, sweep

USER_HOME = "GRAPHMILL_USER_HOME"
"""The variable from which a worker restores the user's home folder."""
_LONGEST_TEMP_PATH = 16  # Ray's sockets lie deep below it, and their paths end at 107 bytes
_OBJECT_STORE_BYTES = 256 << 20  # by default it takes 30% of memory, and we send no weights


def main(driver: Connection) -> None:
    cpus = driver.recv() or machine.cpus()
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH else "/tmp"
    with scratch_folder(parent) as home:
        watcher = threading.Thread(target=_end_with, args=(driver, home))
        watcher.start()
        try:
            driver.send(_start_ray(home, cpus))
        except Exception as error:  # Ray's errors share no base
            with suppress(ConnectionError):
                driver.send(ConnectionError(f"Ray did not start: {error}"))
        watcher.join()


def _start_ray(home: Path, cpus: int) -> str:
    """Start Ray and return its address."""
    # Only this file keeps Ray from asking the clouds' metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    users = {USER_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}
    os.environ.update(users, HOME=str(home), RAY_TMPDIR=str(home))
    import ray

    ray.init(
        address="local",
        num_cpus=cpus,
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        logging_level=logging.ERROR,
        log_to_driver=False,
    )
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the driver decides when Ray ends
    return str(ray.get_runtime_context().gcs_address)


def _end_with(driver: Connection, home: Path) -> None:
    driver.poll(None)
    try:
        for process in (processes := psutil.Process().children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=0.3)
        shutil.rmtree(home, ignore_errors=True)
        sweep()  # the scratch folders of the killed workers
    finally:
        os.killpg(0, signal.SIGKILL)
