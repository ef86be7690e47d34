"""A search on virtual GPUs, and the three sorts of reproducer that a virtual run leaves."""

import json
import subprocess
import sys

import pytest
from sessions import run_pytest, users_environment

from pytest_distrepro import _virtual
from pytest_distrepro.cli import main

pytestmark = pytest.mark.skipif(bool(_virtual.obstacle()), reason=_virtual.obstacle() or "")

# Only r and routing are left to the search, so that it needs four worlds.
FIXED = (
    "--ranks=2 --depth=1 --targets=attn --adapter-layers=all --frozen=none --accumulation=1"
    " --replicas=1 --reshard-after-forward=on --keep-frozen-gathered=off --mixed-precision=off"
    " --activation-checkpointing=off"
)
USERS_TEST = """\
import pytest, torch, torch.distributed as dist

@pytest.mark.dist(ranks=2)
def test_sizes(dist_world):
    dist.all_reduce(torch.ones(1 + dist_world.rank).cuda())
    torch.cuda.synchronize()
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


@pytest.fixture(scope="module")
def found(project):
    options = "--virtual-gpus --allow-frozen --r=1,2 --routing=off,adapter --examples=4 --seed=1"
    places = f"--out={project / 'written'}", f"--report={project / 'found.json'}"
    assert main(["search", *options.split(), *FIXED.split(), *places]) == 1
    return json.loads((project / "found.json").read_text())


@pytest.fixture(scope="module")
def emitting(project):
    (project / "test_user.py").write_text(USERS_TEST)
    options = "--dist-virtual-gpus", "--dist-emit=written", "--dist-artifacts=kept"
    return run_pytest(project, "test_user.py", *options)


@pytest.mark.slow
def test_a_search_finds_and_shrinks_a_failure_and_its_reproducers_run(found, project):
    assert (found["backend"], found["virtual"]) == ("nccl", True)
    assert found["environment"]["nccl"]
    (failure,) = found["failures"]
    assert (failure["outcome"], failure["shrunk"]) == ("mismatch", True)
    assert failure["case"].startswith("LoraCase(r=1,")
    assert failure["case"].endswith("routing='adapter')")
    assert [each["confirmed"] for each in found["reproducers"]] == [True, True], found
    test, script = ((project / each["path"]).read_text() for each in found["reproducers"])
    assert "pytest --dist-virtual-gpus THIS_FILE" in test
    assert "distrepro run --virtual-gpus --ranks 2 THIS_FILE" in script


def test_an_emitted_test_says_how_to_run_it_and_runs(emitting, project):
    assert " confirmed: it fails with collective_mismatch" in emitting.output
    (test,) = project.glob("written/test_user_*.py")
    assert "pytest --dist-virtual-gpus THIS_FILE" in test.read_text()


@pytest.mark.usefixtures("found", "emitting")
def test_without_gpus_a_reproducer_fails_and_names_the_option(project):
    session = run_pytest(project, "written", CUDA_VISIBLE_DEVICES="")
    assert (session.status, len(session.results)) == (1, 2), session.output
    for result in session.results.values():
        assert "found on virtual GPUs: pass --dist-virtual-gpus" in result.text


@pytest.mark.usefixtures("emitting")
def test_a_replay_runs_on_virtual_gpus_and_not_on_gloo(project, capsys):
    script = project / "replay.py"
    assert main(["replay", str(project / "kept"), f"--out={script}"]) == 0
    assert f"distrepro run --virtual-gpus --ranks 2 {script}" in capsys.readouterr().out
    assert main(["run", "--json", "--virtual-gpus", "--ranks=2", str(script)]) == 1
    assert json.loads(capsys.readouterr().out)["findings"][0]["kind"] == "collective_mismatch"

    alone = users_environment(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", CUDA_VISIBLE_DEVICES="")
    done = subprocess.run([sys.executable, script], env=alone, capture_output=True, timeout=300)
    assert (done.returncode, b"recorded on virtual GPUs" in done.stderr) == (1, True)
