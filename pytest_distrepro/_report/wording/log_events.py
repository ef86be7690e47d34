"""Words for a row of a table that comes from a dead job's log, and for how a process ended."""

from __future__ import annotations

import signal

from ..._model.events import DEATHS, OWN_FAULTS, Fingerprint, LogEvent, LogEventKind

_SIGNALS = {known.value: known.name for known in signal.Signals}
_ACTIONS = {
    LogEventKind.SIZES_DIFFER: "got more than it expected{call}",
    LogEventKind.STORE_UNREACHABLE: "could not reach the store{call}",
    LogEventKind.TOO_FEW_JOINED: "timed out at the store{call}",
    LogEventKind.STORE_TIMEOUT: "timed out at the store{call}",
    LogEventKind.NO_NCCL_ID: "got no id for NCCL{call}",
    LogEventKind.BARRIER_MISSED: "timed out in monitored_barrier",
    LogEventKind.TIMED_OUT: "timed out{call}",
    LogEventKind.LOST_PEER: "lost a peer{call}",
    LogEventKind.NETWORK_ERROR: "had a network error{call}",
    LogEventKind.WATCHDOG_STUCK: "its watchdog got stuck",
    LogEventKind.DUMP_SIGNAL: "was told to dump",
    LogEventKind.STOPPED: "was interrupted{call}",
    LogEventKind.INTERRUPTED: "was interrupted{call}",
}


def signal_name(number: int) -> str:
    return _SIGNALS.get(number, f"signal {number}")


def end_text(exit_code: int | None) -> str:
    if exit_code is None:
        return "died"
    if exit_code < 0:
        return f"died of {signal_name(-exit_code)}"
    return f"exited with status {exit_code}"


def event_text(event: LogEvent) -> str:
    if event.kind in DEATHS:
        return end_text(event.exit_code)
    if event.kind in OWN_FAULTS and event.kind not in _ACTIONS:
        return f"raised {event.text.partition(':')[0][:60]}"
    if event.kind is LogEventKind.CALLS_DIFFER:
        return " or ".join(map(_fingerprint_text, event.fingerprints.values()))
    if event.kind is LogEventKind.SEEN:
        return f"in {event.call}" if event.call else "outside communication"
    return _ACTIONS[event.kind].format(call=f" in {event.call}" if event.call else "")


def _fingerprint_text(call: Fingerprint) -> str:
    text = call.op
    if call.shape is not None:
        text += f" {call.dtype or ''}[{call.shape}]"
    if call.number is not None:
        text += f" as #{call.number}"
    return text
