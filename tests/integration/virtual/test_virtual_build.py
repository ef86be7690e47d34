"""Which torch gets virtual GPUs, and how their libraries are built, checked and cached."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_distrepro import _virtual
from pytest_distrepro._model.errors import InputError
from pytest_distrepro._virtual import build, installation
from pytest_distrepro._virtual.installation import Torch

pytestmark = pytest.mark.skipif(bool(_virtual.obstacle()), reason=str(_virtual.obstacle()))


@pytest.fixture
def built():
    return Path(_virtual.variables(1, {}, print)[_virtual.KERNELS_VARIABLE]).parent


@pytest.fixture
def untried(built, tmp_path, monkeypatch):
    """Makes the installed torch an untried one, with a new cache that has only the objects."""
    shutil.copytree(built.parent / "objects", tmp_path / "pytest-distrepro" / "objects")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(Torch, "has_been_tried", False)
    monkeypatch.setattr(_virtual, "_noted_versions", set())
    return tmp_path / "pytest-distrepro"


@pytest.mark.parametrize(
    ("version", "cuda", "tried"),
    [
        ("2.11.0+cu130", "13.0", True),
        ("2.16.7", "13.2", True),
        ("2.16.0+cu130", "13.0", False),
        ("2.16.0.dev20261001+cu132", "13.2", False),
        ("2.100.0+cu132", "13.2", False),
    ],
)
def test_which_builds_count_as_tried(version, cuda, tried):
    torch = replace(installation.find_torch(), version=version, cuda=cuda)
    assert (torch.obstacle(), torch.has_been_tried) == (None, tried)


@pytest.mark.parametrize(
    ("version", "cuda", "reason"),
    [
        ("2.16.0+cpu", None, "need a CUDA build"),
        ("2.9.1+cu130", "13.0", "this is 2.9.1+cu130"),
        ("2.14.1+cu126", "12.6", "for CUDA 12.6"),
    ],
)
def test_builds_that_cannot_work_are_refused(version, cuda, reason):
    assert reason in replace(installation.find_torch(), version=version, cuda=cuda).obstacle()


def test_the_cache_follows_the_compiler_and_its_flags(tmp_path, monkeypatch):
    torch = installation.find_torch()
    folders = [build._cache_folder(torch)]
    monkeypatch.setenv("CXXFLAGS", "-fsanitize=address")
    folders.append(build._cache_folder(torch))
    monkeypatch.setenv("CXX", str(compiler := tmp_path / "c++"))
    for release in ("12", "13.1"):
        compiler.write_text(release)
        compiler.chmod(0o755)
        folders.append(build._cache_folder(torch))
    assert len(set(folders)) == 4


def test_the_sources_compile_without_a_warning(built):
    assert (built / build.LOG).read_text() == ""


def test_an_untried_torch_is_tested_once_and_noted_once(untried):
    objects = set(untried.glob("objects/*.o"))
    said = []
    for _ in range(2):
        _virtual.variables(1, {}, said.append)
    building, note = said
    assert building.startswith("Building virtual GPUs")
    assert "have not been tried on torch" in note
    assert len(list(untried.glob("*/self_test.log"))) == 1
    assert set(untried.glob("objects/*.o")) == objects


def test_a_build_that_fails_the_self_test_is_not_kept(untried, monkeypatch):
    def build_nothing(self):
        (self.folder / build.KERNELS_LIBRARY).touch()

    monkeypatch.setattr(build.Build, "run", build_nothing)
    with pytest.raises(InputError, match=r"fail their self-test .*libvirtualkernels\.so"):
        _virtual.variables(1, {}, print)
    assert not build._cache_folder(installation.find_torch()).exists()
