"""`distrepro identify`, where a simulated rank confirms the calculation."""

import json

import pytest
from folders import DATA

from pytest_distrepro._launch.launcher import Launcher
from pytest_distrepro._trials.identify import senders
from pytest_distrepro._trials.identify.senders import Match, MessageSize
from pytest_distrepro.cli import main
from pytest_distrepro.lora import LoraCase
from pytest_distrepro.lora._geometry import BUILT_IN

pytestmark = pytest.mark.usefixtures("warm_starts")

CONFIG = {
    "model_type": "qwen2",  # It has biases, which no setting mentions.
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 50,
    "num_hidden_layers": 3,
    "vocab_size": 100,
    "tie_word_embeddings": True,
}


@pytest.fixture
def identify(capsys):
    def run(*arguments, model="agpt-2b", simulate=False):
        options = ["--json", f"--model={model}", *["--no-simulation"] * (not simulate)]
        status = main(["identify", *options, *map(str, arguments)])
        matches = json.loads(capsys.readouterr().out)["matches"]
        assert status == (0 if matches else 1)
        return matches

    return run


def test_the_incidents_message_is_confirmed_by_simulation(identify):
    assert identify("--ranks=8", "--numel-in=419840", simulate=True) == [
        {
            "r": 8,
            "targets": ["attn", "mlp"],
            "units": [f"layers.{n}" for n in range(12)],
            "ranks": 8,
            "op": "reduce_scatter",
            "numel_in": 419840,
            "numel_out": 52480,
            "confirmed": True,
        }
    ]


def test_calculation_agrees_with_fsdp2_where_everything_is_padded():
    case, ranks = LoraCase(), 7
    scales = senders.llama_scales(case, BUILT_IN["tiny"], [("attn", "down"), ("unembed",)])
    found = senders.matches(MessageSize(ranks, None, None, None), scales)
    some = [match for match in found if match.r in (None, 9)]
    assert len(some) == 10
    with Launcher() as launcher:
        simulator = senders.Simulator(launcher, case)
        assert all(map(simulator.confirms, some))
        assert not simulator.confirms(Match(10, some[0].targets, some[0].unit, some[0].message))


def test_a_config_is_measured_as_transformers_builds_it(identify, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    weights, biases = 32 * (32 + 16 + 16 + 32) + 3 * 50 * 32 + 2 * 32, 32 + 16 + 16
    adapters = 4 * (32 + 32) + 4 * (32 + 16)
    arguments = "--ranks=2", "--op=all_gather", f"--numel-out={weights + biases + adapters}"
    (match,) = identify(*arguments, "--targets=q,v", model=tmp_path, simulate=True)
    assert (match["r"], match["confirmed"], len(match["units"])) == (4, True, 3)


def test_projections_that_the_model_lacks_are_refused(tmp_path, capsys):
    fused = {**CONFIG, "model_type": "phi3", "pad_token_id": 0}
    (tmp_path / "config.json").write_text(json.dumps(fused))
    message = "--ranks=2", "--op=reduce_scatter", f"--numel-in={4 * (32 + 32) + 4 * (32 + 16)}"
    emit = f"--emit={tmp_path / 'out'}"
    assert main(["identify", f"--model={tmp_path}", "--targets=q,v", emit, *message]) == 2
    assert "has no q_proj, v_proj to adapt" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_match_is_emitted(tmp_path, capsys):
    command = ["identify", "--model=agpt-2b", "--no-simulation", f"--emit={tmp_path}"]
    assert main([*command, "--ranks=8", "--numel-in=212992"]) == 2
    assert "--match, from 1 to 2" in capsys.readouterr().err
    assert main([*command, str(DATA / "logs" / "pasted_excerpt.txt")]) == 0
    assert "r=17, targets attn,mlp  layers.0 to layers.11" in capsys.readouterr().out
    (test,) = tmp_path.glob("test_*.py")
    assert "r=17" in test.read_text()
    assert "1055232" in test.read_text()
