"""Logical time, and the trace that is written in it."""

import json

from folders import DATA
from hypothesis import given
from hypothesis import strategies as st

from pytest_distrepro._model.records import Collective, Group
from pytest_distrepro._model.run import RankLog, Run
from pytest_distrepro._report.timeline import Timeline
from pytest_distrepro.cli import main

GROUPS = {"default": (0, 1, 2), "left": (0, 1), "right": (1, 2)}
RANKS = st.integers(0, 2)


def steps_of(sequences, forgotten=({}, {}, {})):
    logs = [
        RankLog(rank, records=records, forgotten=forgotten[rank])
        for rank, records in enumerate(sequences)
    ]
    groups = {name: Group(name, ranks) for name, ranks in GROUPS.items()}
    return [list(steps) for steps in Timeline(Run(logs, groups)).steps]


@given(st.lists(st.sampled_from(list(GROUPS)) | st.permutations([0, 1, 2])))
def test_calls_that_pair_up_share_a_step(events):
    sequences, pairings = [[], [], []], []
    for event in events:
        if isinstance(event, str):
            parts = dict.fromkeys(GROUPS[event], Collective("barrier", event))
        else:
            sender, receiver, _ = event
            parts = {
                sender: Collective("send", peer=receiver),
                receiver: Collective("recv", peer=sender),
            }
        pairings.append([(rank, len(sequences[rank])) for rank in parts])
        for rank, record in parts.items():
            sequences[rank].append(record)
    steps = steps_of(sequences)
    assert all(len({steps[rank][index] for rank, index in calls}) == 1 for calls in pairings)


ANY_CALL = st.builds(Collective, st.just("barrier"), st.sampled_from(list(GROUPS))) | st.builds(
    Collective, st.sampled_from(["send", "recv"]), peer=RANKS, asynchronous=st.booleans()
)


@given(st.lists(st.lists(ANY_CALL), min_size=3, max_size=3))
def test_steps_rise_however_broken_the_schedule(sequences):
    for records, steps in zip(sequences, steps_of(sequences), strict=True):
        assert len(steps) == len(records)
        assert steps == sorted(set(steps))


def test_a_wrapped_dump_is_aligned_by_number():
    barrier = Collective("barrier")
    sequences = [[barrier] * 3, [barrier], [barrier] * 2]
    assert steps_of(sequences, [{"default": n} for n in (5, 7, 6)]) == [[0, 1, 2], [2], [1, 2]]


def test_explain_exports_dumps(tmp_path):
    path = tmp_path / "trace.json"
    assert main(["explain", str(DATA / "gloo_dumps"), f"--trace={path}"]) == 1
    trace = json.loads(path.read_text())
    assert "logical time" in trace["otherData"]["clock"]
    events = trace["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    (moment,) = {e["ts"] for e in events if e["name"] == "collective_mismatch"}
    calls = [e for e in events if e["ph"] == "X" and e["ts"] == moment]
    assert {names[e["tid"]]: (e["name"], e["args"]["number"]) for e in calls} == {
        "rank 0": ("all_reduce", 4),
        "rank 1": ("all_reduce", 4),
        "rank 2 (culprit)": ("broadcast", 4),
        "rank 3": ("all_reduce", 4),
    }
