"""A sample of each long sweep over random worlds. `make sweeps` runs them whole."""

import jams
import pytest
import stress

from pytest_distrepro import _virtual


def test_random_faults_get_their_verdicts(launcher):
    results = {stress.trial(launcher, seed).partition(": ")[2] for seed in range(24)}
    assert {"passed", "rank_crash, blamed", "collective_mismatch, blamed"} <= results


@pytest.mark.skipif(bool(_virtual.obstacle()), reason=str(_virtual.obstacle()))
def test_random_jams_are_predicted_and_proven(launcher):
    results = {jams.trial(launcher, seed).removesuffix(" on virtual GPUs") for seed in range(12)}
    assert {"predicted certain, jams", "predicted none, completes"} <= results
