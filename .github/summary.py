"""Prints a job's summary in Markdown, and fails a job that tested less than it claims.

It needs only the standard library, so that it also reports on a broken installation.
"""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path

RAN = ("passed", "failed", "xfailed", "xpassed")
LONGEST_QUOTE = 20_000  # Characters. GitHub drops a summary of more than 1 MiB.
MOST_FAILURES = 30


def quoted(text: str) -> str:
    """An indented block, inside which nothing is markup."""
    return "\n".join(f"    {line}" for line in text[:LONGEST_QUOTE].splitlines())


def cell(text: object) -> str:
    return re.sub(r"[^\w .,%()=/-]|_", lambda match: f"&#{ord(match[0])};", str(text))


def backend_of(test: dict) -> str | None:
    """A run on virtual GPUs must never pass for one on real ones."""
    return f"virtual {test['backend']}" if test.get("virtual") else test["backend"]


def shortfall(tests: list[dict], backend: str, nccl: str) -> str | None:
    ran = [test for test in tests if backend_of(test) == backend and test["outcome"] in RAN]
    if not ran:
        return f"no test ran on {backend}"
    ranks = (rank for test in ran for rank in test["environments"])
    loaded = {rank["nccl"] for rank in ranks if "nccl" in rank}
    if nccl != "bundled" and loaded != {nccl}:
        return f"the job is for NCCL {nccl}, and loaded {', '.join(sorted(loaded)) or 'none'}"
    return None


def sections(tests: list[dict]) -> list[str]:
    counts = Counter(test["outcome"] for test in tests)
    rows = ["| test | ranks | backend | outcome | repeats |", "| --- " * 5 + "|"]
    for test in tests:
        repeats = ". ".join(arm["summary"] for arm in test.get("repeats", ()))
        row = (test["nodeid"], test["ranks"], backend_of(test), test["outcome"], repeats)
        rows.append(f"| {' | '.join(cell(each or '') for each in row)} |")
    failures = [test for test in tests if test["outcome"] == "failed" and test["findings"]]
    return [
        f"## {', '.join(f'{count} {outcome}' for outcome, count in counts.items()) or 'No tests'}",
        *(
            f"### {cell(test['nodeid'])}\n\n{quoted(test['findings'][0]['message'])}"
            for test in failures[:MOST_FAILURES]
        ),
        "\n".join(rows),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="the JSON file from --dist-report")
    parser.add_argument("--backend", default="nccl", help="some test must have run on this")
    parser.add_argument("--nccl", default="bundled", help="every rank must have loaded this")
    parser.add_argument("--quote", type=Path, action="append", default=[], help="a file to show")
    arguments = parser.parse_args()
    try:
        tests = json.loads(arguments.report.read_bytes())["tests"]
        problem = shortfall(tests, arguments.backend, arguments.nccl)
    except (OSError, ValueError) as error:
        tests, problem = [], f"pytest left no report: {error}"
    parts = [f"**This job fails: {cell(problem)}.**"] if problem else []
    parts += sections(tests)
    for path in filter(Path.is_file, arguments.quote):
        parts.append(f"### {cell(path.name)}\n\n{quoted(path.read_text(errors='replace'))}")
    print("\n\n".join(parts))
    return 1 if problem else 0


if __name__ == "__main__":
    sys.exit(main())
