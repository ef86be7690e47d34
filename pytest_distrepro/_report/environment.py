"""Compares what the ranks have loaded, with each other and with what the job asked for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import chain

from .._model.run import RankLog, Run, Status
from .._model.text import ranks_text

UNSET = "(unset)"
_MODULE = re.compile(r"(?:^|[:/])(nccl[/-]v?(\d+(?:\.\d+)+)[^:]*)", re.IGNORECASE)
# These follow from where a rank runs or what it has done so far, so healthy ranks differ in them.
_OWN_TO_A_RANK = {
    "transport",
    "env CUDA_MODULE_LOADING",
    "env CUDA_VISIBLE_DEVICES",
    "env GLOO_SOCKET_IFNAME",
    "env NCCL_DEBUG_FILE",
    "env NCCL_HOSTID",
    "env NCCL_SOCKET_IFNAME",
}


def holders(environments: Mapping[int, Mapping[str, str]], key: str) -> dict[str, list[int]]:
    """Return the ranks that have each value of a key.

    For a variable, being unset counts as a value. Ranks that do not know some other fact are left
    out.
    """
    ranks: dict[str, list[int]] = {}
    for rank, environment in environments.items():
        if key in environment or key.startswith("env "):
            ranks.setdefault(environment.get(key, UNSET), []).append(rank)
    return ranks


def values_text(ranks: Mapping[str, list[int]]) -> str:
    """Return '2.29.7', or '2.29.7 on ranks 0-3; 2.24.3 on ranks 4-7'."""
    if len(ranks) == 1:
        return next(iter(ranks))
    return "; ".join(f"{value} on {ranks_text(some)}" for value, some in ranks.items())


def environment_warnings(run: Run) -> list[str]:
    """Return warnings for ranks that differ, and for an NCCL that is not the one asked for."""
    logs = [log for log in run.ranks if log.environment]
    unmet: dict[str, list[int]] = {}
    for log in logs:
        for request in _unmet_requests(log.environment):
            unmet.setdefault(request, []).append(log.rank)

    warnings = list(_differences(logs))
    for request, ranks in unmet.items():
        warnings.append(f"{ranks_text(ranks)} loaded {request}")
    return warnings


def _differences(logs: list[RankLog]) -> Iterator[str]:
    environments = {log.rank: log.environment for log in logs}
    finished = [log.rank for log in logs if log.status is Status.FINISHED]
    one_host = len({log.host for log in logs}) == 1
    for key in dict.fromkeys(chain.from_iterable(environments.values())):
        ranks = holders(environments, key)
        if len(ranks) < 2 or key in _OWN_TO_A_RANK:
            continue
        # One host's ranks start alike. What the test sets shows only in those that got to its end.
        is_set_by_the_test = key.startswith("env ") and one_host and finished in ranks.values()
        if not is_set_by_the_test:
            yield f"the ranks differ in {key.removeprefix('env ')}: {values_text(ranks)}"


def _unmet_requests(environment: Mapping[str, str]) -> Iterator[str]:
    """Yield how the loaded NCCL differs from the one that the environment asks for."""
    if not (path := environment.get("nccl library")):
        return
    version = environment.get("nccl", "of unknown version")
    loaded = f"NCCL {version} ({path})"
    if (offered := environment.get("nccl in LD_LIBRARY_PATH")) and offered not in path.split(", "):
        yield f"{loaded}, not the {offered} in LD_LIBRARY_PATH"
    for module, asked in _MODULE.findall(environment.get("env LOADEDMODULES", "")):
        if "nccl" in environment and not f"{version}.".startswith(f"{asked}."):
            yield f"{loaded}, not that of the loaded module {module}"
