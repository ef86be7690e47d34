"""The page, as a browser shows it."""

import gzip
import json
import os
import shutil
from contextlib import contextmanager

import pytest
from folders import DATA
from sessions import with_cases

from pytest_distrepro._model.records import Collective, Frame, Group
from pytest_distrepro._model.run import RankLog, Run, Status
from pytest_distrepro._report.html import PageEntry, report_page, search_page
from pytest_distrepro._report.wording import explain
from pytest_distrepro.cli import main

MARKUP = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>"
GATHER = Collective("all_gather", numel_in=1, numel_out=64, stack=(Frame("train.py", 7),))
REDUCE = Collective("all_reduce", numel_in=1, stack=(Frame("train.py", 9),))


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if os.environ.get("CI") == "true":
        assert chromium, "CI must install chromium"
    elif not chromium:
        pytest.skip("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # Chromium refuses its sandbox to root.
        yield playwright.chromium.launch(
            executable_path=chromium, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def opened(browser, tmp_path):
    """Shows a page, and checks that it made no request, raised no error and holds no script."""

    @contextmanager
    def show(text):
        path, events = tmp_path / "page.html", []
        path.write_text(text, encoding="utf-8")
        with browser.new_page(viewport={"width": 1280, "height": 720}) as page:
            for event in ("console", "pageerror", "dialog", "request"):
                page.on(event, lambda what: events.append(getattr(what, "url", what)))
            page.goto(path.as_uri())
            yield page
            assert page.locator("script, img").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= 1280
        assert events == [path.as_uri()]

    return show


@pytest.fixture(scope="module")
def session(tmp_path_factory, run_warm_pytest):
    folder = with_cases(tmp_path_factory.mktemp("page"), "test_page.py")
    return run_warm_pytest(folder, "-n1", "--dist-report=page.html")


@pytest.fixture
def page(session, opened):
    with opened((session.folder / "page.html").read_text(encoding="utf-8")) as page:
        yield page


def entry(page, name):
    return page.locator(".entry", has=page.locator("summary code", has_text=name))


def failing(sequences, name="test_it"):
    logs = [RankLog(rank, Status.FINISHED, records=each) for rank, each in enumerate(sequences)]
    run = Run(logs, {"default": Group("default", tuple(range(len(logs))))})
    return report_page([PageEntry(name, "failed", [(run, explain(run))])], {}, "test")


def test_the_verdict_comes_first_and_the_divergence_is_marked(page):
    assert page.inner_text("h1") == "4 tests: 3 failed, 1 passed"
    verdict = page.locator("h2").first
    assert verdict.inner_text() == "ranks 0-1 disagree on the all_reduce's reduce op"
    assert verdict.bounding_box()["y"] < 300
    lanes = entry(page, "test_markup").locator(".lanes")
    assert lanes.locator("tbody th").all_inner_texts() == ["rank 0", "rank 1"]
    marked = lanes.locator(".named").all_inner_texts()
    assert [text.splitlines()[:2] for text in marked] == [
        [f"all_reduce float32[2] {op}", "#4 in group default"] for op in ("sum", "max")
    ]
    arrow = lanes.get_by_text("first divergence").bounding_box()
    assert arrow["x"] == lanes.locator(".named").first.bounding_box()["x"]
    assert "torch" in page.locator("section").last.inner_text()


def test_markup_in_names_and_output_stays_text(page):
    test = entry(page, "test_markup")
    assert MARKUP in test.locator("summary").first.inner_text()
    test.get_by_text("Output", exact=True).click()
    assert test.locator("pre:visible").last.inner_text() == MARKUP


def test_cycle_units_and_plain_failures(page):
    cycle = entry(page, "test_ring").locator(".cycle b").all_inner_texts()
    assert cycle == ["rank 0", "rank 1", "rank 2", "rank 0 again"]
    assert "assert [0, 1] == [1, 0]" in entry(page, "test_fails_after").inner_text()
    healthy = entry(page, "test_healthy")
    healthy.locator("summary").first.click()
    rows = [text.split("\t") for text in healthy.locator(".units tr").all_inner_texts()]
    units = {row[0]: [*row[1:5], row[-1]] for row in rows}
    assert units["layers.0"] == ["ranks 0-1", "1", "1", "1", ""]
    assert units["norm, output"] == ["ranks 0-1", "1", "1", "0", "frozen"]


def test_the_page_carries_its_trace(page):
    with page.expect_download() as download:
        entry(page, "test_markup").get_by_text("Save the trace").click()
    events = json.loads(gzip.decompress(download.value.path().read_bytes()))["traceEvents"]
    assert [event["name"] for event in events if event["ph"] == "X"] == ["all_reduce"] * 8


def test_the_json_report_holds_no_runs(session):
    assert session.entries["test_ring"]["findings"][0]["kind"] == "p2p_deadlock"
    assert "pytest-distrepro run" not in (session.folder / "report.json").read_text()


def test_many_ranks_and_records_make_a_small_page(opened):
    lead_up = [GATHER] * 2000
    text = failing([[*lead_up, REDUCE if rank == 37 else GATHER, GATHER] for rank in range(64)])
    assert len(text) < 150_000
    with opened(text) as page:
        labels = page.locator(".lanes:visible tbody th")
        assert labels.all_inner_texts() == ["rank 37", "ranks 0-36, 38-63"]
        assert "Only 19 of 2,002 steps are shown" in page.inner_text("body")
        box = page.locator(".culprit .named").first.bounding_box()
        assert box["x"] + box["width"] < 1280
        assert box["y"] + box["height"] < 720
        page.get_by_text("A lane per rank").click()
        assert page.locator(".dense tbody tr:visible").count() == 64


def test_a_distant_symptom_is_shown_beside_its_cause(opened):
    odd = Collective("all_gather", numel_in=1, numel_out=64, stack=(Frame("train.py", 3),))
    other = Collective("all_gather", numel_in=1, numel_out=64, stack=(Frame("train.py", 8),))
    usual = [GATHER, other] * 200
    with opened(failing([[odd, *usual], usual, usual])) as page:
        titles = [text for text in page.locator("thead th").all_inner_texts() if text]
        assert titles == ["▼ first divergence", "▼ where it shows"]
        assert page.locator(".absent").all_inner_texts() == ["does not join"] * 2


def test_a_search_is_a_map_of_the_worst_outcomes(opened):
    def row(r, size, outcome):
        facts = {"numel": 8 * r, "case": f"LoraCase(r={r})", "message": MARKUP}
        return {"r": r, "targets": ["attn"], "world_size": size, "outcome": outcome, **facts}

    rows = [row(8, 2, "pass"), row(8, 8, "pass"), row(8, 8, "hang"), row(9, 8, "not run")]
    with opened(search_page(rows, {"torch": MARKUP})) as page:
        assert page.inner_text("h1") == "4 configurations: 1 hang, 1 not run, 2 pass"
        assert [text.split("\t") for text in page.locator(".map tr").all_inner_texts()] == [
            ["targets", "ranks", "8", "9"],
            ["attn", "2", "✓", ""],
            ["attn", "8", "H", "-"],
        ]
        assert page.inner_text("pre") == MARKUP


@pytest.mark.parametrize("source", [DATA / "gloo_dumps", *sorted((DATA / "logs").iterdir())])
def test_explain_writes_the_page(source, opened, tmp_path, capsys):
    path = tmp_path / "explained.html"
    assert main(["explain", "--json", str(source), "--report", str(path)]) == 1
    message = json.loads(capsys.readouterr().out)["findings"][0]["message"]
    with opened(path.read_text(encoding="utf-8")) as page:
        assert page.locator("h2").first.inner_text() == message.partition("\n")[0]
