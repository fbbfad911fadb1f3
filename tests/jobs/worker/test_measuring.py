import json

from click.testing import CliRunner

from graphmill.jobs.cli import main

PLUGIN = """
import os
from graphmill.engine import Target, hookimpl

class Fragile(Target):
    def profile(self, model, calls):
        if model.name == "dies.onnx":
            os._exit(9)
        return super().profile(model, calls)

@hookimpl
def register_targets():
    return {"fragile": Fragile}
"""


def test_a_crash_while_measuring_costs_a_fleets_model_only_its_figures(fleet, tmp_path):
    fleet.add("dies"), fleet.add("lives", layers=2)
    (plugin := tmp_path / "fragile.py").write_text(PLUGIN)
    words = [fleet.source, "-o", fleet.output, "--plugin", plugin, "--target", "fragile"]
    words += ["--measure", "--executor", "local", "--json"]
    outcome = CliRunner().invoke(main, ["optimize", *map(str, words)])
    dies, lives = json.loads(outcome.stdout)["models"]
    assert (dies["status"], lives["status"]) == ("done", "done")
    assert dies["cost"]["problem"] and (fleet.output / "dies.onnx").exists()
    assert lives["cost"]["problem"] is None and lives["cost"]["profiles"]
