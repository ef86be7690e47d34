"""`distrepro identify`, by calculation alone."""

import json

import pytest
from folders import DATA

from pytest_distrepro.cli import main

LOGS = DATA / "logs"


@pytest.fixture
def identify(capsys):
    def run(*arguments, model="agpt-2b", simulate=False):
        options = ["--json", f"--model={model}", *["--no-simulation"] * (not simulate)]
        status = main(["identify", *options, *map(str, arguments)])
        matches = json.loads(capsys.readouterr().out)["matches"]
        assert status == (0 if matches else 1)
        return matches

    return run


def configurations(matches):
    return [(match["r"], ",".join(match["targets"])) for match in matches]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--ranks=8 --numel-in=1055232", [(17, "attn,mlp")]),
        ("--ranks=8 --numel-in=1,084,416", [(18, "attn,mlp"), (113, "q,k,v")]),
        ("--ranks=8 --numel-in=212992", [(16, "attn"), (32, "q,v")]),
        ("--ranks=24 --numel-out=44036", [(17, "attn,mlp")]),
        ("--numel-in=793344 --numel-out=33056", [(8, "attn,mlp")]),
        (f"--ranks=8 --numel-in={2048 * 52480} --op=reduce_scatter", [(2048, "attn,mlp")]),
        ("--ranks=8 --numel-in=212992 --targets=q_proj,v_proj", [(32, "q,v")]),
        ("--ranks=8 --numel-in=419841", []),
    ],
)
def test_numbers(identify, arguments, expected):
    assert configurations(identify(*arguments.split())) == expected


@pytest.mark.parametrize(("log", "r"), [("all_joined.log", 8), ("pasted_excerpt.txt", 17)])
def test_logs(identify, log, r):
    assert configurations(identify(LOGS / log)) == [(r, "attn,mlp")]


def test_any_targets_lists_sets_that_look_alike(identify):
    found = configurations(identify("--ranks=8", "--numel-in=32768", "--targets=any"))
    assert {(8, "q"), (8, "o")} <= set(found)


def test_no_lora_and_frozen_units(identify):
    embedding = 256128 * 2048
    (gather,) = identify("--ranks=8", f"--numel-in={embedding // 8}", f"--numel-out={embedding}")
    assert (gather["r"], gather["op"], gather["units"]) == (None, "all_gather", ["tok_embeddings"])


def test_no_match_names_the_targets_tried(capsys):
    command = ["identify", "--model=tiny", "--no-simulation", "--ranks=2", "--numel-in=7"]
    assert main([*command, "--targets=q,v", "--targets=mlp"]) == 1
    assert "r from 1 to 2048 with targets q,v; mlp." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--ranks=8"], "give a log, or the message's --numel-in"),
        (["--numel-in=8"], "give --ranks"),
        (["--numel-in=8", "--ranks=1"], "nothing on one rank"),
        (["--numel-in=8", "--ranks=-2"], "1 or more"),
        (["--numel-in=64", "--numel-out=8", "--ranks=4"], "must be 4 times the other"),
        (["--numel-in=8", "--ranks=2", "--targets=atn"], "unknown target 'atn'"),
        (["--numel-in=8", "--ranks=2", "--model=absent"], "cannot read absent"),
        (["--numel-in=8", str(LOGS / "all_joined.log")], "not both"),
        ([str(LOGS / "old_format_mismatch.log")], "stuck: all_reduce, broadcast"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, capsys):
    assert main(["identify", "--model=tiny", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
