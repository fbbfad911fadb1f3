import sys

import onnx_ir as ir
import pytest
from onnx_ir.passes.common import CommonSubexpressionEliminationPass

from graphmill.engine import ConfigError, Settings, hookimpl, load_plugins, optimize
from graphmill.engine.passes import discovery
from graphmill.engine.testing import assert_rewrites, parse_model, run_passes
from tests.engine.plugin_files import (
    HEADER,
    install,
    package_files,
    plugin_text,
    saying,
    write_wheel,
)

RELU = parse_model("g (float[N] x) => (float[N] y) { y = Relu(x) }")


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """A folder in which packages count as installed. Nothing that a test loads outlives it."""
    (site := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(site)
    yield site
    for name in [name for name in sys.modules if name.startswith("acme")]:
        del sys.modules[name]


def said(*plugins):
    settings = Settings(chain=["say"], verify={"enabled": False})
    return optimize(RELU, settings, plugins=plugins).result.passes[0].warnings


def with_rule(arguments):
    return plugin_text(f"registry.rules('mine', [rule({arguments})], '')")


FAULTS = {
    "No module named 'absent' at trial.py:1": "import absent",
    "SyntaxError": "def (",
    "SystemExit: 3": "raise SystemExit(3)",
    "wants plugin API 2, and this Graphmill has 1": saying("hi") + "GRAPHMILL_API = 2",
    "none of the hooks": "",
    "register_passes lacks the decorator": "def register_passes(registry): pass",
    "did you mean 'register_passes'": HEADER + "@hookimpl\ndef register_pass(registry): pass",
    "{'reg'} are declared": HEADER + "@hookimpl\ndef register_passes(reg): pass",
    "ZeroDivisionError": saying("hi") + "@hookimpl\ndef register_shape_rules(): 1 / 0",
    "pass 'fold' clashes with a pass of plugin fold": saying("hi", "fold"),
    "pass 'mul-one' clashes with a rule of plugin fold": saying("hi", "mul-one"),
    "rule 'mul-one' clashes with a rule of plugin fold": with_rule("'mul-one', op.Abs(x), to=x"),
    "clashes with a metric of plugin inplace": plugin_text("registry.metric('arena_bytes', '')"),
    "needs a name of small letters": plugin_text("registry.metric('my-bytes', '')"),
    "'a.b' may have only": saying("hi", "a.b"),
    "registered twice": plugin_text("[registry.analysis('a', lambda ctx: 0) for _ in 'ab']"),
    "typed as an Options class": plugin_text("registry.analysis('a', lambda ctx, options: 0)"),
    "must take (ctx) or": plugin_text("registry.analysis('a', lambda: 0)"),
    "register dict() instead": plugin_text("registry.transform('a', dict)"),
    "has not made into a rule": with_rule("'r', op.Abs(x)"),
    "did you mean 'Transpose'? at trial.py:6": with_rule("'r', op.Tranpose(x), to=x"),
    "attribute 'prem'; did you mean 'perm'": with_rule("'r', op.Transpose(x, prem=y), to=x"),
    "uses 'y', which its pattern does not capture; it captures x": with_rule(
        "'r', op.Abs(x), to=y"
    ),
    "uses 'z'": with_rule("'r', op.Abs(x), to=x, when=lambda b, z: z"),
    "did you mean 'finite'": with_rule("'r', op.Abs(x), to=x, math='finit'"),
    "needs one pattern or two": with_rule("'r', op.Abs, to=x"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_plugin_is_named_and_leaves_no_trace(message, tmp_path):
    (trial := tmp_path / "trial.py").write_text(FAULTS[message])
    (good := tmp_path / "good.py").write_text(saying("hi", "good"))
    registry, healthy = load_plugins(files=[trial, good]), load_plugins(files=[good])
    (fault,) = registry.faults
    assert fault.startswith(f"plugin trial ({trial}) is left out: ") and message in fault
    assert registry.versions == healthy.versions and "good" in registry.versions
    assert (registry.passes.keys(), registry.metrics) == (healthy.passes.keys(), healthy.metrics)


def test_patterns_may_name_what_only_old_opsets_or_other_domains_have(tmp_path):
    pattern = "op.BatchNormalization(x, ..., spatial=1) | op('my.Op')(x, any=y)"
    (trial := tmp_path / "trial.py").write_text(with_rule(f"'r', {pattern}, to=lambda b, y: y"))
    assert not load_plugins(files=[trial]).faults


def test_an_installed_plugin_cannot_displace_a_built_in_one(site, caplog):
    install(site, "acme", saying("hi", "patterns"))
    assert optimize(RELU).result.status == "done"
    assert "plugin acme (package acme) is left out" in caplog.text
    with pytest.raises(ConfigError, match=r"unknown pass 'acme'.*plugin acme .* clashes"):
        optimize(RELU, Settings(chain=["acme"]))


def test_options_may_be_annotated_as_text(tmp_path):
    before = """class Words(Options):
    word: str = "default"
def say(ctx: "OnlyForTypeCheckers", options: "Words"):
    ctx.warn(options.word)"""
    (trial := tmp_path / "trial.py").write_text(
        plugin_text("registry.analysis('say', say)", before)
    )
    assert said(trial) == ["default"]


def test_a_file_counts_by_its_content_and_hides_no_module(tmp_path):
    versions = []
    for place, word in (("a", "one"), ("b", "one"), ("b", "two")):
        (file := tmp_path / place / "json.py").parent.mkdir(exist_ok=True)
        file.write_text(saying(word), "utf-8-sig")
        assert said(file) == [word]
        versions.append(load_plugins(files=[file]).versions["json"])
    assert versions[0] == versions[1] != versions[2]
    assert hasattr(sys.modules["json"], "dumps")


def test_a_wheel_replaces_the_installed_plugin_and_its_own_earlier_build(site, tmp_path):
    install(site, "acme", saying("installed"))
    assert said() == ["installed"]
    wheel, versions = tmp_path / "acme-1.0-py3-none-any.whl", set()
    for word in ("first", "second", "first"):
        assert said(write_wheel(wheel, package_files("acme", saying(word)))) == [word]
        versions.add(load_plugins(files=[wheel]).versions["acme"])
    assert len(versions) == 2


def test_a_wheel_may_need_another_and_serves_only_the_call_that_names_it(tmp_path):
    library = package_files("acme_lib", "")
    del library["acme_lib-1.0.dist-info/entry_points.txt"]
    wheels = [
        write_wheel(tmp_path / "a.whl", package_files("acme", "import acme_lib\n" + saying("hi"))),
        write_wheel(tmp_path / "b.whl", library),
    ]
    assert said(*wheels) == ["hi"]
    assert "acme" not in load_plugins().versions
    with pytest.raises(ConfigError, match=r"b\.whl: no entry point"):
        load_plugins(files=wheels[1:])


def test_files_that_are_no_plugins_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "MAX_WHEEL_BYTES", 1 << 20)
    (tmp_path / "text.whl").write_text("text")
    write_wheel(tmp_path / "bare.whl", {"a.py": ""})
    write_wheel(tmp_path / "climbs.whl", {"../a.py": ""})
    write_wheel(tmp_path / "vast.whl", {"a.py": " " * (2 << 20)})
    reasons = {
        "absent.py": "No such file",
        "source.tar.gz": "a plugin file is a wheel",
        "text.whl": "not a wheel",
        "bare.whl": "not the wheel of a plugin",
        "climbs.whl": "not a wheel: it has files outside",
        "vast.whl": "over 1 MiB",
    }
    for name, reason in reasons.items():
        with pytest.raises(ConfigError, match=f"{name}: {reason}"):
            load_plugins(files=[tmp_path / name])


@pytest.mark.parametrize("wrap", [lambda step: step, ir.passes.functionalize])
def test_an_onnx_ir_pass_registers_as_it_is(wrap):
    class Borrowed:
        @hookimpl
        def register_passes(self, registry):
            registry.transform("cse", wrap(CommonSubexpressionEliminationPass()))

    assert_rewrites(
        "cse",
        before="g (float[N] x) => (float[N] y) { a = Abs(x)  b = Abs(x)  y = Add(a, b) }",
        after="g (float[N] x) => (float[N] y) { a = Abs(x)  y = Add(a, a) }",
        registry=load_plugins({"borrowed": Borrowed()}),
        chain=["cse"],
    )


def test_a_shape_rule_lets_built_in_rules_see_past_a_foreign_operator(tmp_path):
    model = parse_model("""<ir_version: 10, opset_import: ["": 18, "my": 1]>
        g (float[2, 3] x) => (int64[2] y) { t = my.Same(x)  y = Shape(t) }""")
    same = "lambda site: Fact(site.fact(0).dtype, site.shape(0))"
    hook = f"def register_shape_rules(): return {{'my.Same': {same}}}"
    (trial := tmp_path / "trial.py").write_text(f"{HEADER}@hookimpl\n{hook}")
    for files, folded in (([], False), ([trial], True)):
        _, fired = run_passes(model, load_plugins(files=files))
        assert ("fold-shape" in fired) == folded
