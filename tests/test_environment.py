"""What ranks say they loaded. The NCCL here is a stand-in library with only a version."""

import json
import shutil
import subprocess
import sys

import pytest
from sessions import users_environment

from pytest_distrepro._analysis.environment import environment_warnings, shown_value
from pytest_distrepro._model.channel import RankStart
from pytest_distrepro._model.run import RankLog, Run, Status
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._rank import environment

LOG = """\
n1:7:7 [0] NCCL INFO NET/Plugin: Loaded net plugin AWS Libfabric (v6)
n1:7:7 [0] NCCL INFO NET/OFI Using aws-ofi-nccl 1.6.0
n1:7:7 [0] NCCL INFO NET/OFI Using transport protocol SENDRECV
n1:7:7 [0] NCCL INFO Using network AWS Libfabric
n1:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read
n1:7:9 [0] NCCL INFO Channel 01/0 : 0[0] -> 1[1] via P2P/CUMEM/read
n1:7:9 [0] NCCL INFO Channel 00/0 : 7[3] -> 0[0] [receive] via NET/AWS Libfabric/3/GDRDMA
"""


def build(path, version):
    path.parent.mkdir(exist_ok=True)
    source = f"int ncclGetVersion(int *code) {{ *code = {version}; return 0; }}"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_env_reports_what_is_loaded_and_not_what_was_asked_for(tmp_path):
    loaded = build(tmp_path / "bundled/libnccl.so.2", 22907)
    asked = build(tmp_path / "module/libnccl.so.2.24.3", 22403)
    asked.with_name("libnccl.so.2").symlink_to(asked)
    plugin = build(tmp_path / "module/libnccl-net.so", 0)
    done = subprocess.run(
        [shutil.which("distrepro", path=f"{sys.prefix}/bin"), "env", "--ranks=2", "--json"],
        env=users_environment(
            LD_PRELOAD=f"{loaded}:{plugin}",
            LD_LIBRARY_PATH=str(asked.parent),
            LOADEDMODULES="gcc/13:aws-ofi-nccl/1.6.0:nccl/2.24.3",
            FI_AUTH_KEY="open sesame",
            UNRELATED="open sesame",
            CUDA_VISIBLE_DEVICES="",
            PYTHONHASHSEED="0",
        ),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert [each["rank"] for each in result["environments"]] == [0, 1]
    # A CUDA build of torch maps its own NCCL as well.
    facts = result["environment"]
    versions, libraries = facts["nccl"], facts["nccl library"]
    assert ("2.29.7", str(loaded)) in zip(versions.split(", "), libraries.split(", "), strict=True)
    assert facts["plugin"] == str(plugin)
    has = f"ranks 0-1 loaded NCCL {versions} ({libraries})"
    assert result["warnings"] == [
        f"{has}, not the {asked} in LD_LIBRARY_PATH",
        f"{has}, not that of the loaded module nccl/2.24.3",
    ]
    assert "env FI_AUTH_KEY" in result["environment"]
    assert "sesame" not in done.stdout


def test_nccls_log_gives_the_transport_and_is_kept(tmp_path, monkeypatch):
    (tmp_path / "0.nccl").write_text(LOG)
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / "0.nccl"))
    monkeypatch.setenv("MY_SWITCH", "as the rank sees it")
    spec = WorldSpec(2, "nccl", env={"MY_SWITCH": "as asked"})
    start = RankStart(0, spec, b"", tmp_path, tmp_path, tmp_path, {})
    facts = environment.describe(start)
    assert facts["network"] == "AWS Libfabric"
    assert facts["transport"] == "NET/AWS Libfabric/GDRDMA, P2P/CUMEM"
    assert facts["plugin version"] == "aws-ofi-nccl 1.6.0"
    assert facts["env MY_SWITCH"] == "as the rank sees it"
    assert "env NCCL_DEBUG_FILE" not in facts
    assert environment.files(start) == {"nccl.log": LOG}

    (tmp_path / "0.nccl").write_text(f"first\n{'x' * 2_000_000}\nlast")
    kept = environment.files(start)["nccl.log"]
    assert (kept[:5], kept[-4:], len(kept) < 1_001_000) == ("first", "last", True)


@pytest.mark.parametrize(
    ("name", "value", "hidden"),
    [
        ("HF_TOKEN", "abc", True),
        ("WANDB_API_KEY", "abc", True),
        ("DB_PASS", "abc", True),
        ("MIRROR", "https://me:abc@example.org/", True),
        ("ANYTHING", "hf_" + "a" * 30, True),
        ("NCCL_IB_PKEY", "1", False),
        ("TOKENIZERS_PARALLELISM", "false", False),
        ("LD_LIBRARY_PATH", "/opt/lib", False),
    ],
)
def test_secrets_are_hidden_and_still_tell_a_change(name, value, hidden):
    assert (value not in shown_value(name, value)) is hidden
    assert shown_value(name, value) != shown_value(name, value + "x")


def warnings_for(*environments, hosts="aaaa", hung=()):
    logs = [
        RankLog(
            rank,
            Status.RUNNING if rank in hung else Status.FINISHED,
            hosts[rank],
            environment=facts and {"python": "3.11", **facts},
        )
        for rank, facts in enumerate(environments)
    ]
    return environment_warnings(Run(logs))


def test_ranks_that_differ_are_named():
    usual, odd = {"nccl": "2.29.7"}, {"nccl": "2.24.3", "env NCCL_ALGO": "Ring"}
    assert warnings_for(usual, usual, odd) == [
        "the ranks differ in nccl: 2.29.7 on ranks 0-1; 2.24.3 on rank 2",
        "the ranks differ in NCCL_ALGO: (unset) on ranks 0-1; Ring on rank 2",
    ]


def test_what_healthy_ranks_differ_in_is_no_warning():
    first = {"transport": "P2P/CUMEM", "env NCCL_HOSTID": "0", "network": "IB"}
    assert warnings_for(first, {"transport": "NET/IB", "env NCCL_HOSTID": "1"}, {}) == []


def test_a_variable_that_a_dead_rank_could_not_report_is_no_warning():
    ranks = {"env NCCL_ALGO": "Ring"}, {"torch": "2.13.0"}
    assert warnings_for(*ranks, hung=[1]) == []
    assert len(warnings_for(*ranks, hung=[1], hosts="ab")) == 1


@pytest.mark.parametrize(
    ("modules", "warns"),
    [
        ("nccl/2.29", False),
        ("NCCL/2.29.7-GCCcore-13.2.0-CUDA-12.4.0", False),
        ("aws-ofi-nccl/1.6.0:nccl-tests/2.13.6", False),
        ("nccl/2.2", True),
        ("cuda/12.9:lib/NCCL/2.18.3-CUDA-12.1.1", True),
    ],
)
def test_a_module_is_matched_by_its_version(modules, warns):
    facts = {"nccl": "2.29.7", "nccl library": "/lib/libnccl.so.2", "env LOADEDMODULES": modules}
    assert bool(warnings_for(facts)) is warns
