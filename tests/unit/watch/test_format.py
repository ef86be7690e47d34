"""A watch folder opens in every later release, whatever has become of the classes in it."""

import dataclasses
import os
import pickle
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
from folders import DATA

from pytest_distrepro._model.errors import InputError
from pytest_distrepro._model.records import Frame
from pytest_distrepro._model.run import RankLog, Run
from pytest_distrepro._report.wording import evidence_notes, explain
from pytest_distrepro._storage.schemas import Schema
from pytest_distrepro._watch import format as stored
from pytest_distrepro._watch.builder import BuilderState, JobBuilder
from pytest_distrepro._watch.reading import read_watch_folder

from .simulation import Job, drift, train

VERSION_1 = DATA / "version_1" / "watch"


@pytest.mark.parametrize(("mode", "kinds"), [("healthy", []), ("drifting", ["replica_divergence"])])
def test_a_running_ddp_job_of_version_1(mode, kinds):
    (_, first), (_, second) = read_watch_folder(VERSION_1 / mode, Job(None))
    assert [record.op for record in first.ranks[1].records] == ["barrier"]
    for log in second.ranks:
        assert sum("dist.all_reduce" in record.stack[-1].code for record in log.records) == 20
    verdicts = explain(second)
    assert [verdict.kind for verdict in verdicts] == kinds
    assert all("step 12" in each.message and "train.py:25" in each.message for each in verdicts)
    assert "The watcher on vm" in " ".join(evidence_notes(second))


def required_fields(kind):
    if not dataclasses.is_dataclass(kind):
        return set(kind._fields) - set(kind._field_defaults)
    fields = (each for each in dataclasses.fields(kind) if each.init)
    return {f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING}


def test_every_name_of_version_1_has_a_place_today():
    """If this fails, give your new field a default, or add the old name to `RENAMED`."""
    for old_class, old_fields in stored.stored_layouts(1, b"").items():
        if name := stored.RENAMED.get(old_class, old_class):
            fields = {stored.RENAMED.get(f"{old_class}.{old}", old) for old in old_fields} - {None}
            assert fields <= set(stored.SCHEMA.layouts[name]), old_class
            assert required_fields(stored.SCHEMA.classes[name]) <= fields, old_class


def test_a_builder_knows_nothing_that_is_not_saved():
    """If this fails, make your new attribute a field of `BuilderMemory` or `BuilderState`."""
    builder = JobBuilder(BuilderState.at_start(Run([RankLog(0)])), stored.SCHEMA.load)
    saved = {"state", "run", "memory"}
    made_from_those = {"ledger", "_readers", "_shared"}
    only_for_tests = {"notes", "compared", "asserted", "_output"}
    assert set(vars(builder)) - saved - made_from_those - only_for_tests == {"unanswered"}


def test_a_state_is_the_same_through_its_layouts(tmp_path):
    """That is how the next release will read it."""
    job = Job(tmp_path)
    watcher = job.add_watcher()
    ranks = watcher.start([0, 1])
    train(ranks)
    drift(ranks)
    ranks[0].step()
    job.wait(1)
    watcher.node.coordinator.save()
    data = watcher.node.folder.saved_state()
    state = stored.SCHEMA.loader(stored.SCHEMA.layouts, {})(data)
    assert state == stored.SCHEMA.load(data)
    builder_state = state.worlds[1].state
    assert builder_state.memory.replicas.run is builder_state.run


@dataclass
class Old:
    __module__ = "pytest_distrepro._model.records"
    frames: list[Frame]
    counts: dict[str, int]
    dropped: int = 0


def test_classes_may_be_renamed_and_reordered_and_gain_fields(monkeypatch):
    class Place(NamedTuple):
        row: int
        file: str
        column: int = -1

    @dataclass
    class New:
        places: list[Place]
        counts: dict[str, int]
        added: list[int] = field(default_factory=list)

    monkeypatch.setattr(f"{Old.__module__}.Old", Old, raising=False)
    Place.__module__ = New.__module__ = Old.__module__
    frame = Frame("\udcff.py", 3)
    data = pickle.dumps(Old([frame, frame], defaultdict(int, a=1)))
    renames = {
        "Old": "New",
        "Old.frames": "places",
        "Old.dropped": None,
        "Frame": "Place",
        "Frame.line": "row",
        "Frame.function": None,
        "Frame.code": None,
    }
    new = Schema(New).loader(Schema(Old).layouts, renames)(data)
    assert new == New([Place(3, "\udcff.py")] * 2, {"a": 1})
    assert (new.places[0] is new.places[1], new.counts["b"]) == (True, 0)


@pytest.mark.parametrize("version", [1, stored.VERSION])
@pytest.mark.parametrize("state", [pickle.dumps(os.getcwd), pickle.dumps(3), b"\x80\x05half"])
def test_a_state_that_is_not_ours_is_refused(tmp_path, version, state):
    (tmp_path / f"distrepro-watch-{version}").write_bytes(stored.MARKER)
    (tmp_path / "state").write_bytes(state)
    with pytest.raises(InputError, match="is damaged"):
        read_watch_folder(tmp_path)


def test_a_newer_folder_is_refused(tmp_path):
    (tmp_path / f"distrepro-watch-{stored.VERSION + 1}").touch()
    with pytest.raises(InputError, match="needs a newer"):
        read_watch_folder(tmp_path)
