"""Compares what the ranks have loaded."""

from __future__ import annotations

from .._model.run import Run
from .._model.text import ranks_text


def environment_warnings(run: Run) -> list[str]:
    versions: dict[str, list[int]] = {}
    for log in run.ranks:
        if version := log.environment.get("torch"):
            versions.setdefault(version, []).append(log.rank)
    listed = "; ".join(f"{version} on {ranks_text(ranks)}" for version, ranks in versions.items())
    return [f"the ranks differ in torch: {listed}"] if len(versions) > 1 else []
