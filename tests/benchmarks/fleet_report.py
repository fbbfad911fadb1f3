"""Time the fleet report for a made-up fleet, and in Chromium.

python -m tests.benchmarks.fleet_report FOLDER [MODELS]
"""

import sys
import time
from pathlib import Path

from graphmill.jobs.report.fleet import read_fleet
from graphmill.jobs.report.publish import write_report
from graphmill.jobs.state.runs import save_run
from tests.jobs.report.browser import chromium
from tests.jobs.results import large_runs

_TIMED = """async (action) => {
    const started = performance.now();
    await eval(action);
    document.body.getBoundingClientRect();  // forces the layout
    return performance.now() - started;
}"""
_ACTIONS = {
    "sort by name": "sortBy(columns[0])",
    "sort by size": "sortBy(columns[4])",
    "filter": "byId('search').value = 'ranker 1'; filter()",
    "open a model": "history.pushState(0, '', '#model=' + rows.at(-1).name); followAddress()",
}


def main(folder, count):
    state, file = str(folder / "state"), folder / "report.html"
    for run in large_runs(count):
        save_run(state, run)
    started = time.process_time()
    write_report(read_fleet(state), str(file))
    print(f"write: {time.process_time() - started:.1f} CPU s, {file.stat().st_size / 1e6:.1f} MB")
    with chromium() as browser:
        page = browser.new_page()
        page.goto(file.as_uri())
        loaded_ms = page.evaluate("performance.getEntriesByType('navigation')[0].duration")
        print(f"load: {loaded_ms:.0f} ms")
        page.screenshot(path=folder / "report.png")
        for label, action in _ACTIONS.items():
            print(f"{label}: {page.evaluate(_TIMED, action):.0f} ms")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]) if sys.argv[2:] else 10_000)
