"""The exception that each kind of finding raises."""

from __future__ import annotations

from typing import Any


class DistReproError(AssertionError):
    """A fault in how the ranks worked together. `findings` has the root cause first."""

    findings: tuple[Any, ...] = ()  # Verdicts, whose module every pytest run need not import.

    @property
    def kind(self) -> str | None:
        """The name of the root cause's kind, such as "missing_rank"."""
        if not self.findings:
            return None
        name: str = self.findings[0].kind.value
        return name

    @property
    def culprits(self) -> list[int]:
        """The ranks that the root cause blames. It is empty if no rank is singled out."""
        if not self.findings:
            return []
        return list(self.findings[0].culprits)


class MismatchError(DistReproError):
    """The ranks' records conflict."""


class HangError(DistReproError):
    """The ranks do not finish."""


class DeadlockError(HangError):
    """Proven: some rank waits for what no rank can still do."""


class StallError(HangError):
    """No rank made progress until the timeout."""


class LatentHangError(HangError):
    """The run passed, and it hangs if one rank reads another value."""


class RankCrashError(DistReproError):
    """A rank's process ended before its test did."""


class ImbalanceError(DistReproError):
    """An FSDP unit was all-gathered in a backward pass that skipped its reduce-scatter."""


class DivergenceError(DistReproError):
    """What should be the same on several ranks is not."""


class DivergenceWarning(UserWarning):
    """The test passed, and parameters that it declared as replicas differ."""


class ParityError(DistReproError):
    """From the same weights and samples, N ranks' gradients or updates are not one rank's."""


class RaceError(DistReproError):
    """Two accesses to one buffer, one a write, that no stream or event orders."""


class HazardWarning(UserWarning):
    """The test passed here, and can hang or corrupt data on NCCL."""


class InputError(Exception):
    """Bad usage or input. The message names the cause, and is shown without a traceback."""
