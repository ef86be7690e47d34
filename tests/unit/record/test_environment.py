"""What a rank reads from its variables and from NCCL's log."""

from pytest_distrepro._model.backends import NCCL
from pytest_distrepro._record import environment

LOG = """\
n1:7:7 [0] NCCL INFO NET/Plugin: Loaded net plugin AWS Libfabric (v6)
n1:7:7 [0] NCCL INFO NET/OFI Using aws-ofi-nccl 1.6.0
n1:7:7 [0] NCCL INFO NET/OFI Using transport protocol SENDRECV
n1:7:7 [0] NCCL INFO Using network AWS Libfabric
n1:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read
n1:7:9 [0] NCCL INFO Channel 01/0 : 0[0] -> 1[1] via P2P/CUMEM/read
n1:7:9 [0] NCCL INFO Channel 00/0 : 7[3] -> 0[0] [receive] via NET/AWS Libfabric/3/GDRDMA
"""


def test_nccls_log_gives_the_transport_and_is_kept(tmp_path, monkeypatch):
    (tmp_path / "0.nccl").write_text(LOG)
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / "0.nccl"))
    monkeypatch.setenv("MY_SWITCH", "as the rank sees it")
    hints = environment.Hints(NCCL, variables={"MY_SWITCH": "as asked"}, own_folder=tmp_path)
    facts = environment.describe(hints)
    assert facts["network"] == "AWS Libfabric"
    assert facts["transport"] == "NET/AWS Libfabric/GDRDMA, P2P/CUMEM"
    assert facts["plugin version"] == "aws-ofi-nccl 1.6.0"
    assert facts["env MY_SWITCH"] == "as the rank sees it"
    assert "env NCCL_DEBUG_FILE" not in facts
    assert environment.nccl_log() == LOG

    (tmp_path / "0.nccl").write_text(f"first\n{'x' * 2_000_000}\nlast")
    kept = environment.nccl_log()
    assert (kept[:5], kept[-4:], len(kept) < 1_001_000) == ("first", "last", True)
