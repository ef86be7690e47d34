"""`distrepro replay`: what the scripts say, and what is refused."""

import ast
import json

import pytest
from folders import DATA
from hypothesis import given
from hypothesis import strategies as st

from pytest_distrepro._model.records import Collective, Frame, Group
from pytest_distrepro._model.run import RankLog, Run, Status
from pytest_distrepro._report.artifacts import keep_artifacts
from pytest_distrepro._reproduce.replay.loops import Loop, folded
from pytest_distrepro.cli import main


@pytest.fixture
def replay(tmp_path, capsys):
    def write(source, *options):
        if isinstance(source, Run):
            source = keep_artifacts(tmp_path, "recorded", source, [])
        path = tmp_path / f"replay_{len(list(tmp_path.iterdir()))}.py"
        assert main(["replay", "--json", str(source), "--out", str(path), *options]) == 0
        return path, json.loads(capsys.readouterr().out)

    return write


def finished(*sequences):
    logs = [RankLog(rank, Status.FINISHED, records=each) for rank, each in enumerate(sequences)]
    return Run(logs, {"default": Group("default", tuple(range(len(logs))))})


def test_a_log_of_a_network_fault_says_that_its_replay_passes(replay):
    _, result = replay(DATA / "logs" / "all_joined.log")
    assert (result["recorded"]["kind"], result["expected"]) == ("transport_stall", None)
    assert "\nreduce_scatter(zeros(52480), zeros(419840))" in result["script"]
    assert "# Expect the replay to pass" in result["script"]


def stuck_log(path, *calls):
    path.write_text(
        "".join(
            f"[rank{rank}]:[E ProcessGroupNCCL.cpp:1] [PG ID 1 PG GUID {group} Rank {place}]"
            f" Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5, OpType={op},"
            f" NumelIn={numel_in}, NumelOut={numel_out}, Timeout(ms)=1000)\n"
            for rank, group, place, op, numel_in, numel_out in calls
        )
    )
    return path


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ((1, 4, 0, "_REDUCE_SCATTER_BASE", 2000, 1000), "(rank 1 and 1 more), whose other members"),
        ((3, 4, 1, "ALLREDUCE", 8, 8), "(rank 3 and at least 1 more), whose other members"),
        ((1, 0, 1, "SEND", 8, 8), "a transfer whose peer"),
    ],
)
def test_a_stuck_call_that_cannot_be_reissued_is_refused(call, cause, tmp_path, capsys):
    assert main(["replay", str(stuck_log(tmp_path / "log", call))]) == 2
    assert cause in capsys.readouterr().err


def test_copied_calls_are_neither_counted_nor_said_to_agree(replay):
    notes = " ".join(replay(DATA / "logs" / "pasted_excerpt.txt")[1]["notes"])
    assert "1 of its 1 calls" in notes
    assert "says nothing of the cause: not every call of ranks 1-7 is known" in notes


def test_a_fault_that_calls_cannot_show_is_owned_up_to(replay):
    first, second = (
        Collective("all_gather", numel_in=4, unit=unit, phase="forward") for unit in "ab"
    )
    _, result = replay(finished([first], [second]))
    assert (result["recorded"]["kind"], result["expected"]) == ("forward_order_violation", None)
    assert any("the fault lies in what it cannot keep" in note for note in result["notes"])


def test_a_large_world_makes_a_short_script(replay):
    def ring(rank):
        send = Collective("send", numel_in=4, peer=(rank + 1) % 64, batched=True)
        return [send, Collective("recv", numel_out=4, peer=(rank - 1) % 64, batched=True)] * 100

    _, result = replay(finished(*map(ring, range(64))))
    assert result["calls"] == 12800
    assert (
        "for _ in range(100):\n"
        "    batch.append(dist.P2POp(dist.isend, zeros(4), (rank + 1) % WORLD_SIZE))\n"
        "    batch.append(dist.P2POp(dist.irecv, zeros(4), (rank - 1) % WORLD_SIZE))\n"
        "    start_batch()\n"
    ) in result["script"]


def test_recorded_text_stays_text(replay):
    text = '"""\nplanted()\r\x0cplanted()\0'
    stack = (Frame(text, 1),)
    record = Collective("all_reduce", text, 1, dtype=text, unit=text, stack=stack, reduce_op=text)
    run = finished([record], [])
    run.groups[text] = Group(text, (0, 1), label=text)
    tree = ast.parse(replay(run)[1]["script"])
    assert "planted" not in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def test_another_file_is_never_overwritten(tmp_path, capsys):
    path = tmp_path / "replay.py"
    command = ["replay", str(DATA / "gloo_dumps"), "--out", str(path)]
    assert (main(command), main(command)) == (0, 0)
    assert f"distrepro run --ranks 4 {path}" in capsys.readouterr().out
    edited = path.read_text() + "print('mine')\n"
    path.write_text(edited)
    assert main(command) == 2
    assert "holds something else" in capsys.readouterr().err
    assert path.read_text() == edited


def test_bad_input_gets_one_line(tmp_path, capsys):
    def refusal(*arguments):
        assert main(["replay", *map(str, arguments)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    both = DATA / "gloo_dumps", DATA / "logs" / "all_joined.log"
    assert "there are 2 runs; choose with --run" in refusal(*both)
    assert "--run must be from 1 to 2" in refusal(*both, "--run=3")
    assert "no call that can be reissued" in refusal(
        keep_artifacts(tmp_path, "a", finished([]), [])
    )
    simulated = Run([RankLog(0)], backend="fake", size=8)
    assert "was simulated" in refusal(keep_artifacts(tmp_path, "b", simulated, []))
    assert "directory" in refusal(both[0], "--out", tmp_path)


def unfolded(items):
    return [x for i in items for x in (unfolded(i.body) * i.times if isinstance(i, Loop) else [i])]


@given(st.lists(st.tuples(st.text("abc", max_size=4), st.integers(1, 5))))
def test_folding_loses_nothing(runs):
    items = list("".join(text * times for text, times in runs))
    assert unfolded(folded(items)) == items


def test_long_inner_loops_fold_within_outer_ones():
    inner = Loop(500, ("a",))
    assert folded(("b" + "a" * 500) * 30) == (Loop(30, ("b", inner)),)
    assert len(folded(("a" * 500 + "b") * 30)) <= 3  # The loop may start in mid-pass.
