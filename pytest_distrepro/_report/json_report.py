"""The JSON report, as plain data. docs/reference.md describes its fields."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .._model.findings import Finding

VERSION = 1


def finding_data(finding: Finding) -> dict[str, Any]:
    return {
        "kind": finding.kind.value,
        "severity": finding.severity,
        "proven": finding.proven,
        "culprits": list(finding.culprits),
        "message": finding.message,
        "sites": [
            {
                "rank": site.rank,
                "action": site.action,
                "stack": [frame._asdict() for frame in site.stack],
            }
            for site in finding.sites
        ],
    }


def report_text(environment: Mapping[str, Any], tests: Sequence[Mapping[str, Any]]) -> str:
    report = {"version": VERSION, "environment": environment, "tests": tests}
    return json.dumps(report, indent=1) + "\n"
