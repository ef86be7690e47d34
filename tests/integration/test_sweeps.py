"""A sample of each long sweep over random worlds. `make sweeps` runs them whole."""

import harmlessness
import jams
import pytest
import stress

from pytest_distrepro import _virtual

needs_virtual_gpus = pytest.mark.skipif(bool(_virtual.obstacle()), reason=str(_virtual.obstacle()))


@pytest.mark.slow
def test_random_faults_get_their_verdicts(launcher):
    results = {stress.trial(launcher, seed).partition(": ")[2] for seed in range(24)}
    assert {"passed", "rank_crash, blamed", "collective_mismatch, blamed"} <= results


@needs_virtual_gpus
def test_random_jams_are_predicted_and_proven(launcher):
    results = {jams.trial(launcher, seed).removesuffix(" on virtual GPUs") for seed in range(12)}
    assert {"predicted certain, jams", "predicted none, completes"} <= results


@pytest.mark.parametrize("backend", ["gloo", pytest.param("virtual", marks=needs_virtual_gpus)])
def test_recording_changes_nothing(backend, tmp_path):
    programs = ["uncaught_exception", *harmlessness.random_programs(range(12))]
    assert harmlessness.harm_done(programs, tmp_path, virtual=backend == "virtual") == []
    output = (tmp_path / "recorded" / "seeds-0-11.0.stdout").read_text()
    assert output.count("ended with weights") == 12
    for action in ("out_of_memory", "checkpointed_function", "warning_from_torch"):
        assert action in output
