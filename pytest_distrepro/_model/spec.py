"""What world to start: the validated arguments of the `dist` marker, `dist_run` or a command."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .backends import FAKE, GLOO, NCCL, Backend, named
from .errors import InputError
from .faults import Fault

if TYPE_CHECKING:
    from .findings import Kind

AUTO = "auto"  # NCCL where each rank can have a GPU, else gloo.
REAL_BACKENDS = (AUTO, GLOO.name, NCCL.name)
BACKENDS = (*REAL_BACKENDS, FAKE.name)
MOST_RANKS = 256  # Each is a process, and gloo connects every pair.
MOST_SIMULATED_RANKS = 65536
DEFAULT_TIMEOUT = 60.0
DEFAULT_GPU_MEMORY = 80.0  # GiB, of a virtual card.
MOST_GPU_MEMORY = 4096  # GiB. A larger number was surely meant as MiB.
DEFAULT_EXPLORE_RUNS = 40
RANK_VARIABLES = frozenset({"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK"})
# In a world's `env`: each value gets templates of its own, with hash seeds that follow from it.
TRIAL_VARIABLE = "DISTREPRO_TRIAL"

# Whether a world is compared with one rank. If that is required, a program must have steps.
ParityCheck = Literal["off", "if it trains", "required"]


@dataclass(frozen=True)
class WorldSpec:
    """All that decides how a world is started and judged, apart from the program that it runs.

    A search knows its stored journal by the repr. So a new field must stay out of the repr.
    """

    size: int
    backend: str = GLOO.name
    timeout: float = DEFAULT_TIMEOUT
    env: Mapping[str, str] = field(default_factory=dict)
    init: bool = True
    faults: tuple[Fault, ...] = ()
    unchecked: frozenset[Kind] = frozenset()
    seed: int = 0  # Of each rank's random generators, and of the jitter.
    jitter: float = 0  # The longest injected delay around a collective, in milliseconds.
    share_gpus: bool = False
    end_at_injected_stall: bool = False  # Once that holds up every rank, skip the timeout.
    virtual: bool = field(default=False, repr=False)  # Its ranks get virtual cards.
    strict: bool = field(default=False, repr=False)  # Its warnings are errors.
    # Its ranks serve no other world, and what they write to files is thrown away.
    scratch: bool = field(default=False, repr=False)
    explore: int = field(default=0, repr=False)  # The most reruns that explore it. 0 is off.
    kept_folder: Path | None = field(default=None, repr=False)  # Its writes here last even so.
    parity: ParityCheck = field(default="off", repr=False)
    gloo_by_default: bool = field(default=False, repr=False)  # "auto" found too few GPUs.
    weightless: bool = field(default=False, repr=False)  # Its virtual cards skip large kernels.
    gpu_memory: float = field(default=DEFAULT_GPU_MEMORY, repr=False)
    spare_cards: int = field(default=0, repr=False)  # Virtual ones that no rank has for its own.

    @property
    def semantics(self) -> Backend:
        """Return how its backend behaves. "auto" must have been resolved by now."""
        return named(self.backend)


@dataclass
class TimeLimit:
    """The seconds that a whole test may take, whether or not it makes progress.

    Starting templates and ranks does not count against it.
    """

    left: float
    total: float


def checked_size(value: object, name: str, backend: str = GLOO.name) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}")
    if value > MOST_SIMULATED_RANKS or (value > MOST_RANKS and not named(backend).simulated):
        raise InputError(
            f"{name}={value} is over the limit of {MOST_RANKS} real ranks"
            f' ({MOST_SIMULATED_RANKS} with backend="fake")'
        )
    return value


def checked_backend(value: object, name: str, choices: tuple[str, ...] = BACKENDS) -> str:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return str(value)


def checked_amount(value: object, name: str, unit: str, *, allow_zero: bool = False) -> float:
    """Return a finite number above 0, or from 0 on with `allow_zero`. An error names the `unit`."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InputError(f"{name} must be a number of {unit}, not {value!r}")
    if not 0 <= value < math.inf or not (value or allow_zero):
        least = "0 or more" if allow_zero else "more than 0"
        raise InputError(f"{name} must be {least} {unit}, and finite, not {value!r}")
    return float(value)


def checked_gpu_memory(value: object, name: str) -> float:
    size = checked_amount(value, name, "GiB")
    if size > MOST_GPU_MEMORY:
        raise InputError(f"{name} is in GiB, and can be at most {MOST_GPU_MEMORY}, not {value!r}")
    return size


def checked_spec(
    size: object,
    backend: object,
    timeout: object,
    seed: object,
    jitter: object = 0,
    env: object = None,
    init: object = True,
    faults: object = (),
    checks: object = None,
    strict: object = False,
    weightless: object = False,
    gpu_memory: float = DEFAULT_GPU_MEMORY,
    explore: object = False,
    parity: object = False,
) -> WorldSpec:
    """Return a spec from arguments as users give them. An `InputError` names any that is bad."""
    backend = checked_backend(backend, "backend")
    size = checked_size(size, "ranks", backend)
    if not isinstance(init, bool):
        raise InputError(f"init must be True or False, not {init!r}")
    if not isinstance(strict, bool):
        raise InputError(f"strict must be True or False, not {strict!r}")
    if not isinstance(weightless, bool):
        raise InputError(f"weightless must be True or False, not {weightless!r}")
    if not isinstance(parity, bool):
        raise InputError(f"parity must be True or False, not {parity!r}")
    if named(backend).simulated and not init:
        raise InputError('init=False cannot be simulated: backend="fake" makes the group itself')
    if isinstance(seed, bool) or not isinstance(seed, int):
        raise InputError(f"seed must be a whole number, not {seed!r}")
    return WorldSpec(
        size=size,
        backend=backend,
        timeout=checked_amount(timeout, "timeout", "seconds"),
        env=checked_env({} if env is None else env),
        init=init,
        faults=_checked_faults(faults, size),
        unchecked=_unchecked_kinds({} if checks is None else checks),
        seed=seed,
        jitter=checked_amount(jitter, "jitter", "milliseconds", allow_zero=True),
        strict=strict,
        weightless=weightless,
        gpu_memory=gpu_memory,
        explore=_checked_explore(explore),
        parity="required" if parity else "off",
    )


def _checked_explore(explore: object) -> int:
    if not isinstance(explore, int) or explore < 0:
        raise InputError(f"explore must be True, False or a number of reruns, not {explore!r}")
    if explore is True:
        return DEFAULT_EXPLORE_RUNS
    return int(explore)


def checked_runs(value: object, name: str) -> int:
    if not isinstance(value, int) or value < 1:
        raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}")
    return value


def checked_env(env: Any) -> dict[str, str]:
    """Return the variables to set in each rank, with their values as strings.

    Those that say where a rank stands in its world are refused, since the launcher sets them.
    """
    if not isinstance(env, Mapping):
        raise InputError(f"env must be a dict of variables, not {env!r}")
    for name, value in env.items():
        is_name = isinstance(name, str) and name and "=" not in name
        is_value = isinstance(value, str | int | os.PathLike)
        if not is_name or not is_value or "\0" in f"{name}{value}":
            raise InputError(f"env cannot set {name!r} to {value!r}: use a name and a string")
        if name in RANK_VARIABLES or name in ("MASTER_ADDR", "MASTER_PORT"):
            raise InputError(f"env cannot set {name}: it is set for each rank, as torchrun does")
    return {name: str(value) for name, value in env.items()}


def _checked_faults(given: Any, size: int) -> tuple[Fault, ...]:
    faults = tuple(given) if isinstance(given, list | tuple) else (given,)
    for fault in faults:
        if not isinstance(fault, Fault):
            raise InputError(f"faults must come from pytest_distrepro.faults, unlike {fault!r}")
        if max(fault.ranks or (0,)) >= size:
            raise InputError(f"{fault!r} names a rank outside this world of {size}")
    return faults


def _unchecked_kinds(checks: Any) -> frozenset[Kind]:
    """Return the kinds that `checks` switches off."""
    from .findings import OPTIONAL, Kind

    if not isinstance(checks, Mapping) or not all(isinstance(on, bool) for on in checks.values()):
        raise InputError(f'checks must look like {{"nccl_hazard": False}}, not {checks!r}')
    for kind in checks:
        if kind not in OPTIONAL:
            raise InputError(f"checks can switch {', '.join(sorted(OPTIONAL))}; not {kind!r}")
    return frozenset(Kind(kind) for kind, on in checks.items() if not on)
