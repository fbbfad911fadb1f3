"""The page in a real browser."""

import pytest

from graphmill.engine.build import optimize_file
from graphmill.engine.result import PassReport
from graphmill.engine.settings import Settings
from graphmill.jobs.report.fleet import fleet_of
from graphmill.jobs.report.publish import write_report
from graphmill.jobs.state.runs import ModelResult
from tests.jobs.report.browser import chromium
from tests.jobs.results import done, failed, large_runs, run_of
from tests.jobs.rig import require

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    require("chromium")
    pytest.importorskip("playwright")
    with chromium() as context:
        yield context


@pytest.fixture
def show(browser, tmp_path):
    """Open a report. It may log no error, and fetch nothing but itself."""
    page, faults, file = browser.new_page(), [], tmp_path / "report.html"
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    own = (file.as_uri(), "data:")
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))

    def open_report(run, previous=None):
        write_report(fleet_of(run, previous), str(file))
        page.goto(file.as_uri())
        return page

    yield open_report
    page.close()
    assert faults == []


def names(page):
    return page.locator("#table tbody a").all_text_contents()


def open_detail(page, link):
    link.click()
    page.wait_for_selector("dialog[open]")
    return page.inner_text("dialog")


def test_a_real_result_shows_operators_rules_plans_and_times(show, fleet):
    source, output = fleet.add("team/a", layers=2), fleet.output / "team/a.onnx"
    chain = ("fold", "layout", "reshard", "inplace")
    settings = Settings(chain=chain, options={"layout": {"devices": 2}}, strict=True, measure=True)
    result = optimize_file(source, output, settings)
    model = ModelResult(**dict(result), name="team/a.onnx")
    page = show(run_of(model, failed("z.onnx", "timeout"), output=str(fleet.output)))

    assert page.locator("main > section").first.get_attribute("id") == "totals"
    assert page.locator("#plot circle").count() == 1
    assert "Raise limits.time" in page.inner_text("#problems")
    assert names(page) == ["z.onnx", "team/a.onnx"]
    text = open_detail(page, page.locator("#table a").last)
    rule = next(iter(result.passes[0].rewrites))
    for part in (
        "Identity\t2\t0",
        rule,
        "Sharding plan",
        "Mesh",
        "CPU time",
        "Peak memory",
        "Session start",
        "In matrix products",
    ):
        assert part in text
    assert page.locator("dialog img").evaluate("i => i.decode().then(() => i.naturalWidth)") > 0
    page.reload()  # the address names the model
    page.wait_for_selector("dialog[open]")


def test_names_and_messages_stay_text(show):
    odd = "</script><img src=x onerror=alert(1)><!-- \"'&amp; {{7*7}} 100% a+b #?é"
    details = {odd: odd, "rows": [{odd: odd}], "picture": odd}
    report = PassReport(name=odd, rewrites={odd: 1}, warnings=[odd], details=details, error=odd)
    models = failed(f"{odd}1", odd, odd), done(odd, passes=[report], operators_before={odd: 1})
    page = show(run_of(*models, output=f"/{odd}", orphans=[odd]), run_of(done(f"{odd}2")))
    assert names(page) == [f"{odd}1", odd]
    assert page.inner_text("#changes").count(odd) == 4
    assert open_detail(page, page.locator("#problems a").last).count(odd) > 10
    assert page.locator("img").count() == 0
    page.keyboard.press("Escape")
    page.fill("#search", "100% é1")
    assert names(page) == [f"{odd}1"]


def test_ten_thousand_models_can_be_sorted_filtered_and_opened(show):
    previous, run = large_runs(10_000)
    page = show(run, previous)
    assert page.inner_text("#count").endswith("100 of 10,000")
    assert page.evaluate("document.querySelectorAll('*').length") < 3000

    page.click("th button:text-is('Size')")
    by_size = sorted((m for m in run.models if m.bytes_after), key=lambda m: -m.bytes_after)
    assert names(page) == [model.name for model in by_size[:100]]
    page.click("#next")
    assert names(page) == [model.name for model in by_size[100:200]]

    page.click("#problems [data-show='problem:bad_model']")
    assert set(names(page)) == {m.name for m in run.models if m.cause == "bad_model"}
    page.select_option("#show", "")
    page.fill("#search", "-9999/")
    assert names(page) == [run.models[-1].name]
    text = open_detail(page, page.locator("#table a"))
    assert f"Nodes\t{run.models[-1].nodes_before:,}\t" in text
