"""`run.json` loses nothing, and keeps every key that a release has written."""

import json

import msgspec
import pytest
import schedules
from folders import DATA
from hypothesis import given

from pytest_distrepro._model.replicas import History
from pytest_distrepro._model.run import Failure, RankLog, Run
from pytest_distrepro._storage import run_file
from pytest_distrepro._storage.run_schema import (
    RunFile,
    StoredFailure,
    StoredHistory,
    StoredRank,
    StoredRun,
    field_names,
)


@given(schedules.mutated([*schedules.CHANGES, "drop"]))
def test_an_artifact_keeps_the_whole_run(schedule):
    run = schedules.on_paper(schedule)
    assert run_file.decode(run_file.encode("test", run)) == ("test", run)


@pytest.mark.parametrize(
    ("model", "stored", "left_out"),
    [
        (Run, StoredRun, {"evidence"}),
        (RankLog, StoredRank, {"records"}),
        (Failure, StoredFailure, set()),
        (History, StoredHistory, set()),
    ],
)
def test_every_field_is_stored(model, stored, left_out):
    """If this fails, add or rename your field in `_storage/run_schema.py` too."""
    assert field_names(model) - left_out == field_names(stored)


def places(info, path="", found=None):
    """Return the path of every key and position that a type reads, and whether it is required."""
    found = {} if found is None else found
    for position, field in enumerate(getattr(info, "fields", ())):
        is_tuple = isinstance(info, msgspec.inspect.NamedTupleType)
        inner = f"{path}.{position if is_tuple else field.encode_name}"
        found[inner] = field.required
        places(field.type, inner, found)
    for name in ("item_type", "value_type"):
        if hasattr(info, name):
            places(getattr(info, name), path, found)
    for each in getattr(info, "types", ()):
        places(each, path, found)
    return found


def test_every_key_of_version_1_is_still_read():
    """If this fails, give your new field a default, or keep the renamed field's stored key."""
    released = set(json.loads((DATA / "version_1" / "run_keys.json").read_text()))
    today = places(msgspec.inspect.type_info(RunFile))
    assert released - today.keys() == set()
    parents = {"", *released}
    required = {path for path in today if today[path] and path.rpartition(".")[0] in parents}
    assert required - released == set()
