"""Words for a row of a table that comes from a dead job's log, and for how a process ended."""

from __future__ import annotations

import signal

from ..._model.events import DEATHS, OWN_FAULTS, Event, Fingerprint, Sign

_SIGNALS = {known.value: known.name for known in signal.Signals}
_ACTIONS = {
    Sign.SIZES_DIFFER: "got more than it expected{call}",
    Sign.STORE_UNREACHABLE: "could not reach the store{call}",
    Sign.TOO_FEW_JOINED: "timed out at the store{call}",
    Sign.STORE_TIMEOUT: "timed out at the store{call}",
    Sign.NO_NCCL_ID: "got no id for NCCL{call}",
    Sign.BARRIER_MISSED: "timed out in monitored_barrier",
    Sign.TIMED_OUT: "timed out{call}",
    Sign.LOST_PEER: "lost a peer{call}",
    Sign.NETWORK_ERROR: "had a network error{call}",
    Sign.WATCHDOG_STUCK: "its watchdog got stuck",
    Sign.DUMP_SIGNAL: "was told to dump",
    Sign.STOPPED: "was interrupted{call}",
}


def end_text(exit_code: int | None) -> str:
    if exit_code is None:
        return "died"
    if exit_code < 0:
        return f"died of {_SIGNALS.get(-exit_code, f'signal {-exit_code}')}"
    return f"exited with status {exit_code}"


def event_text(event: Event) -> str:
    if event.sign in DEATHS:
        return end_text(event.exit_code)
    if event.sign in OWN_FAULTS:
        return f"raised {event.text.partition(':')[0][:60]}"
    if event.sign is Sign.CALLS_DIFFER:
        return " or ".join(map(_fingerprint_text, event.fingerprints.values()))
    if event.sign is Sign.SEEN:
        return f"in {event.call}" if event.call else "outside communication"
    return _ACTIONS[event.sign].format(call=f" in {event.call}" if event.call else "")


def _fingerprint_text(call: Fingerprint) -> str:
    shape = "" if call.shape is None else f" {call.dtype or ''}[{call.shape}]"
    return f"{call.op}{shape}{'' if call.number is None else f' as #{call.number}'}"
