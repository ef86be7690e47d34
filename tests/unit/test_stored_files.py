"""What a release has written opens in every later one. Never regenerate these files."""

import json

from folders import DATA

from pytest_distrepro.cli import main


def test_an_artifact_of_version_1(capsys):
    assert main(["explain", "--json", str(DATA / "version_1")]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["kind"], finding["culprits"]) == ("missing_rank", [0])
    assert finding["sites"][0]["stack"][-1]["line"] == 8
