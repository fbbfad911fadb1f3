"""The manual's examples work, and it describes all that is public."""

import ast
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import click
import onnx
import pytest
import yaml
from pydantic import BaseModel

from graphmill.engine import load_plugins
from graphmill.engine.passes.registry import HOOKS
from graphmill.jobs import Job, load_job
from graphmill.jobs.cli import main
from graphmill.jobs.metrics.families import Families
from graphmill.jobs.spec.jobfile import _models_in
from tests import public_names, reference
from tests.engine.pipeline.models import write_pipeline
from tests.manual import (
    GUIDES,
    PAGES,
    ROOT,
    blocks_of,
    furnish,
    prose_of,
    prose_words,
    quoted_words,
    text_of,
)
from tests.plugins.inplace.test_state import decoder

BUILT_IN = {name: plugin for name, plugin in load_plugins().plugins.items() if plugin.is_built_in}
HARMLESS = {"graphmill", "cat", "cd", "cp", "grep", "head", "ls", "mkdir", "true", "wc"}
"""What a block that runs may call. Any other program might reach outside its folder."""

_RUN_BLOCKS = """
import pathlib, pickle, subprocess, sys
sys.path.insert(0, "")
names = {"__name__": "__main__"}
for where, title, is_shell, text in pickle.load(sys.stdin.buffer):
    print("Block at", where, flush=True)
    if title:
        pathlib.Path(title).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(title).write_text(text)
    elif is_shell:
        subprocess.run(["bash", "-e", "-o", "pipefail", "-c", text], check=True)
    else:
        exec(compile(text, where, "exec"), names)
"""


def undescribed(names, *pages):
    described = quoted_words("\n".join(prose_of(page) for page in pages or PAGES))
    return sorted(set(names) - described)


def check_stays_local(block):
    advice = f"{block.where}: open the block with `no-run`, since it"
    assert "://" not in re.sub(r"\s# .*", "", block.text), f"{advice} has an address"
    for words in block.commands() if block.is_shell else ():
        assert words[0] in HARMLESS, f"{advice} calls {words[0]}"
        assert words[1:2] != ["schedule"], f"{advice} never ends"
        assert not any(w.startswith("--address") for w in words), f"{advice} needs a cluster"


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if p not in GUIDES and any(b.runs for b in blocks_of(p))]
)
def test_the_examples_run(page, tmp_path):
    furnish(tmp_path)
    onnx.save(decoder("added mask"), tmp_path / "decoder.onnx")
    write_pipeline(tmp_path / "t5-small", ["encoder_model", "decoder_model_merged"])
    blocks = [block for block in blocks_of(page) if block.runs or block.title]
    for block in blocks:
        if block.runs or block.title == "job.yaml":
            check_stays_local(block)
    steps = [(b.where, b.title, b.is_shell, b.script if b.is_shell else b.text) for b in blocks]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [sys.executable, "-c", _RUN_BLOCKS],
        input=pickle.dumps(steps),
        cwd=tmp_path,
        env={**os.environ, "PATH": path, "RAY_ADDRESS": "", "ORT_DISABLE_TELEMETRY": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout.decode().rpartition("Block at")[2]


@pytest.mark.parametrize("page", PAGES)
def test_every_example_parses(page, tmp_path):
    for block in blocks_of(page):
        if block.runs and page not in GUIDES:  # test_guides.py gives those a network of their own
            check_stays_local(block)
        if block.language == "python":
            ast.parse(block.text, block.where)
        elif block.language == "yaml" and {"sources", "output"} <= {*yaml.safe_load(block.text)}:
            (tmp_path / block.where).write_text(block.text)
            load_job(tmp_path / block.where, check_passes="plugins:" not in block.text)
        for words in block.commands() if block.is_shell else ():
            if words[:3] == ["ray", "job", "submit"] and "--" in words:
                words = words[words.index("--") + 1 :]
            if words[0] == "graphmill" and not words[1].startswith("-"):
                assert words[1] in main.list_commands(None), block.where
                command = main.get_command(None, words[1])
                command.make_parser(click.Context(command)).parse_args(words[2:])


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub("`[^`]*`", "", prose_of(page)))
    for file, anchor in links:
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{file}#{anchor}"


def test_the_generated_tables_are_current():
    assert reference.write("--check", "--diff") == 0, "run `python -m tests.reference`"


def test_the_manual_can_be_read_in_an_hour():
    assert sum(len(text_of(page).split()) for page in ("README", *GUIDES)) < 5_000
    assert sum(len(prose_words(page)) for page in PAGES) < 14_000


def test_the_readme_links_to_every_page():
    assert not [page for page in PAGES.keys() - {"README"} if f"{page}.md" not in text_of("README")]


@pytest.mark.parametrize("name", [name for name, plugin in BUILT_IN.items() if plugin.passes])
def test_a_plugins_page_has_its_passes_rules_and_options(name):
    passes = BUILT_IN[name].passes.values()
    names = [n for p in passes for n in (p.name, *p.options.model_fields)]
    names += [form.name for form in BUILT_IN[name].forms]
    assert not undescribed([*names, *(rule.name for p in passes for rule in p.rules)], name)


def test_every_metric_is_described():
    ours = [
        metric.name + ("_total" if metric.type == "counter" else "")
        for metric in Families().registry.collect()
    ]
    plugins = [f"graphmill_{name}" for plugin in BUILT_IN.values() for name in plugin.metrics]
    missing = undescribed([*ours, *plugins])
    assert len(ours) > 10 and not undescribed(name.removeprefix("graphmill_") for name in missing)


def test_every_job_file_key_is_described():
    def keys(model: type[BaseModel]):
        for name, field in model.model_fields.items():
            yield name
            yield from (key for inner in _models_in(field.annotation) for key in keys(inner))

    assert not undescribed(keys(Job), "job-files")


@pytest.mark.parametrize("name", main.list_commands(None))
def test_a_commands_section_has_its_flags(name):
    sections = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", prose_of("cli"), re.MULTILINE))
    own = {"optimize": [name, "run"], "explain": [name, "optimize"]}.get(name, [name])
    text = "".join(body for title, body in sections.items() if {*own} & {*title.split(", ")})
    options = [p for p in main.get_command(None, name).params if isinstance(p, click.Option)]
    assert text and not {flag for option in options for flag in option.opts} - quoted_words(text)


def test_every_hook_and_public_name_is_described():
    names = [*HOOKS]
    for _, name, value in public_names.public():
        is_keys = name in ("Job", "Limits", "Override", "Source", "Variant")
        names += [name, *(() if is_keys else public_names.members(value))]
    assert not undescribed(names, "api", "job-files", "writing-plugins")


def test_the_public_names_are_those_listed():
    assert public_names.listing() == public_names.LISTED.read_text(), public_names.__doc__


def test_a_plugin_uses_only_what_anothers_page_offers():
    for file in (ROOT / "plugins/graphmill/plugins").glob("*/**/*.py"):
        own = file.relative_to(ROOT / "plugins/graphmill/plugins").parts[0]
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("graphmill.plugins."):
                other, *modules = node.module.split(".")[2:]
                names = [*modules, *(alias.name for alias in node.names)]
                assert other == own or not undescribed(names, other), file


def test_plugins_use_only_public_names():
    public = {name for module, name, _ in public_names.public() if module == "graphmill.engine"}
    for file in (ROOT / "plugins").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            match node:
                case ast.ImportFrom(module="graphmill.engine", names=names):
                    assert {alias.name for alias in names} <= public, file
                case ast.ImportFrom(module=str(name)) | ast.alias(name=name):
                    inner = name.startswith("graphmill.engine")
                    assert not inner or name == "graphmill.engine.testing", f"{file}: {name}"
                case ast.Attribute(value=ast.Name(id="ctx" | "b" | "registry"), attr=name):
                    assert not name.startswith("_"), f"{file}: {name}"
