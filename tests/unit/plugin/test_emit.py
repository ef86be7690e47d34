"""`--dist-emit` never turns a failure into a crash."""

from types import SimpleNamespace

from pytest_distrepro._plugin.controller.emit import emit_reproducers


def test_trouble_while_emitting_is_reported_and_not_raised(request, tmp_path):
    worlds = SimpleNamespace(item=request.node, settings=SimpleNamespace(emit=tmp_path))
    said = emit_reproducers(worlds, [(ValueError(), None)])
    assert said.startswith("Could not finish the reproducers: AttributeError")
