"""An artifact's encoding loses nothing."""

import schedules
from hypothesis import given

from pytest_distrepro._model import artifact


@given(schedules.mutated([*schedules.CHANGES, "drop"]))
def test_an_artifact_keeps_the_whole_run(schedule):
    run = schedules.on_paper(schedule)
    assert artifact.decode(artifact.encode("test", run)) == ("test", run)
