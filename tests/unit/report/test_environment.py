"""Which differences between the ranks' environments get a warning."""

import pytest

from pytest_distrepro._model.run import RankLog, Run, Status
from pytest_distrepro._model.text import shown_value
from pytest_distrepro._report.environment import environment_warnings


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
