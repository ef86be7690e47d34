"""The examples in the manual run, and print the reports shown beside them.

A page's `python` blocks are joined into one test file. A block's tests must pass, unless a `text`
block with the report follows, at once or after a command. Fragments that cannot run are fenced
as `py`.
"""

import re

from folders import ROOT

from pytest_distrepro._model.findings import Kind

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"(?s)```python\n(.*?)```\n(?:\n```sh\n[^`]*```\n)?(?:\n```text\n(.*?)```)?")
FILE_NAMES = {"README": "example"}


def write_examples(folder):
    """Return the expected report of each test by its file and name, None if it passes."""
    expected = {}
    for page in PAGES:
        examples = list(EXAMPLE.finditer(page.read_text()))
        file = f"test_{FILE_NAMES.get(page.stem, page.stem)}.py"
        if examples:
            (folder / file).write_text("\n".join(example[1] for example in examples))
        for example in examples:
            for name in re.findall(r"^def (test_\w+)", example[1], re.MULTILINE):
                expected[file, name] = example[2]
    return expected


def printed(session, name):
    """A failure's report, or else the warning."""
    if session[name].outcome == "failed":
        return session[name].text
    findings = session.entries.get(name, {}).get("findings")
    if not findings:
        return None
    return f"{Kind(findings[0]['kind']).raises.__name__}: {findings[0]['message']}"


def stable(report):
    """Less the times, and what changes with the versions of libraries, such as their frames."""
    lines = (line for line in report.splitlines() if not re.match(r" +(torch|python3)\S*:\d", line))
    changing = r"proven in [\d.]+ s|\S+ backend of torch \S+"
    return re.sub(changing, "", " ".join(" ".join(lines).split()))


def without_peer_error(report, expected):
    """A peer's error is quoted, above any advice, only if it came before the verdict."""
    before, quoted, rest = report.partition(" The wait of ")
    advice = expected.removeprefix(before)
    return before + advice if quoted and rest.endswith(advice) else report


def test_examples(tmp_path, run_warm_pytest):
    expected = write_examples(tmp_path)
    session = run_warm_pytest(tmp_path, "--dist-ranks=8", "--dist-backend=gloo", "--tb=short")
    for (file, name), report in expected.items():
        if report is None:
            cases = [case for case in session.results if case.partition("[")[0] == name]
            assert {session[case].outcome for case in cases} == {"passed"}, (file, session.output)
        else:
            report = stable(report)
            assert without_peer_error(stable(printed(session, name)), report) == report, file
