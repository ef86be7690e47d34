"""Which worlds get virtual GPUs."""

import pytest

from pytest_distrepro import _virtual
from pytest_distrepro._launch.devices import choice as devices
from pytest_distrepro._model.errors import InputError
from pytest_distrepro._model.spec import WorldSpec


@pytest.fixture(autouse=True)
def no_real_cards_are_asked_for(monkeypatch):
    monkeypatch.setattr(_virtual, "obstacle", lambda: None)
    monkeypatch.setattr(devices, "visible_gpus", pytest.fail)


@pytest.mark.parametrize(
    ("asked", "backend", "virtual"),
    [
        ("auto", "nccl", True),
        ("nccl", "nccl", True),
        ("gloo", "gloo", False),
        ("fake", "fake", False),
    ],
)
def test_a_pinned_backend_is_kept(asked, backend, virtual):
    spec = devices.placed(WorldSpec(32, asked), share_gpus=True, virtual=True)
    assert (spec.backend, spec.virtual, spec.share_gpus) == (backend, virtual, False)
    assert devices.unmet_need(spec) is None


def test_an_obstacle_is_an_error_and_never_a_fall_back_to_gloo(monkeypatch):
    monkeypatch.setattr(_virtual, "obstacle", lambda: "Virtual GPUs need Linux.")
    with pytest.raises(InputError, match="need Linux"):
        devices.placed(WorldSpec(2, "auto"), virtual=True)


def test_several_nodes_are_refused(monkeypatch):
    monkeypatch.setattr(devices, "other_nodes", [[]])
    with pytest.raises(InputError, match="cannot span several nodes"):
        devices.placed(WorldSpec(2, "auto"), virtual=True)
