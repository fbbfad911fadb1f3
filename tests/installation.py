"""Graphmill as a user installs it: from its wheel, into an environment of its own."""

import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.manual import ROOT

OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}


def shell(script, folder, env):
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_environment(folder, wheel):
    """Variables for a venv with `wheel` installed. It borrows our other packages, to save time.

    Python does not read the `.pth` files of a borrowed folder, so the checkout is out of sight.
    """
    venv.create(folder, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": folder})
    Path(packages, "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    for name, module in {"pip": "pip", "pytest": "pytest", "ray": "ray.scripts.scripts"}.items():
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec python -P -m {module} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    env = {"PATH": f"{folder}/bin{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": "", **OFFLINE}
    shell(f"pip install --no-compile --no-deps --ignore-installed {wheel}", folder, env)
    where = shell("python -c 'import graphmill.jobs as j; print(j.__file__)'", folder, env)
    assert where.startswith(str(folder))
    return env


def build_wheel(folder):
    shell(f"{sys.executable} -m build -wn -o . {ROOT}", folder, os.environ)
    return next(folder.glob("graphmill-*.whl"))
