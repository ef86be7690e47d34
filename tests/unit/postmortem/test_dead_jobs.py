"""An input for each way in which a job dies, with its model-labelled reading in `expected.json`.

They are synthetic, but for the `torch_2_14` and `torch_2_16` inputs. torch wrote those on virtual
GPUs, and only the paths in them were changed.
"""

import bz2
import gzip
import io
import json
import lzma
import shutil
import tarfile
import zipfile

import pytest
from folders import DATA
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_distrepro._model.errors import InputError
from pytest_distrepro._postmortem.diagnosis import explain
from pytest_distrepro._postmortem.reading import read_runs

JOBS = DATA / "dead_jobs"
EXPECTED = json.loads((JOBS / "expected.json").read_text())
LOGS = [name for name in EXPECTED if name.endswith(".log")]
CHATTER = st.sampled_from(
    [
        "",
        "Loading checkpoint shards: 100%|██████████| 2/2 [00:01<00:00,  1.52it/s]",
        "wandb: Currently logged in as: someone",
        "UserWarning: TypedStorage is deprecated.",
    ]
)


def root_cause(*paths):
    return next(verdict for _, run in read_runs(paths) for verdict in explain(run))


def reading(*paths):
    verdict = root_cause(*paths)
    return verdict.kind, verdict.culprits, verdict.proven


@pytest.mark.parametrize("name", EXPECTED)
def test_the_first_cause_is_found(name):
    expected, verdict = EXPECTED[name], root_cause(JOBS / name)
    text = " ".join(verdict.message.lower().split())
    assert verdict.kind in expected["kind"], verdict.message
    assert list(verdict.culprits) == expected.get("culprits", list(verdict.culprits))
    assert [word for word in expected["mentions"] if word.lower() not in text] == []
    assert [word for word in expected.get("avoids", ()) if word in text] == []


@settings(max_examples=60)
@given(
    name=st.sampled_from(LOGS),
    before=st.lists(CHATTER),
    line_end=st.sampled_from(["\n", "\r\n"]),
    prefix=st.sampled_from(["", "\x1b[0m", "2026-03-04T10:15:09.123456789Z "]),
    pack=st.sampled_from([bytes, gzip.compress, bz2.compress, lzma.compress]),
)
def test_a_log_reads_the_same_however_it_was_kept(
    tmp_path_factory, name, before, line_end, prefix, pack
):
    lines = [*before, *(JOBS / name).read_text().splitlines()]
    path = tmp_path_factory.getbasetemp() / "kept.log"
    path.write_bytes(pack("".join(prefix + line + line_end for line in lines).encode()))
    assert reading(path) == reading(JOBS / name)


@settings(max_examples=60)
@given(name=st.sampled_from(LOGS), data=st.data())
def test_lost_lines_never_prove_another_rank_guilty(tmp_path_factory, name, data):
    lines = (JOBS / name).read_text().splitlines(keepends=True)
    kept = lines[: data.draw(st.integers(1, len(lines)))]
    (path := tmp_path_factory.getbasetemp() / "cut.log").write_text("".join(kept))
    try:
        verdicts = [verdict for _, run in read_runs([path]) for verdict in explain(run)]
    except InputError:
        return
    if verdicts and verdicts[0].proven:
        assert set(verdicts[0].culprits) <= set(root_cause(JOBS / name).culprits)


@pytest.mark.parametrize("packing", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_reads_as_its_folder_and_is_not_unpacked(packing, tmp_path):
    archive = shutil.make_archive(str(tmp_path / "job"), packing, JOBS, "dumps_lagging_rank")
    assert reading(archive) == reading(JOBS / "dumps_lagging_rank")
    assert len(list(tmp_path.iterdir())) == 1


def test_archives_nested_too_deep_are_refused(tmp_path):
    data = (JOBS / LOGS[0]).read_bytes()
    for _ in range(5):
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.writestr("inner", data)
        data = packed.getvalue()
    (tmp_path / "job.zip").write_bytes(data)
    with pytest.raises(InputError, match="nested more than 4 deep"):
        read_runs([tmp_path / "job.zip"])


def test_an_archive_that_claims_too_much_is_refused_at_once(tmp_path):
    (member := tarfile.TarInfo("job.log")).size = 1 << 40
    (tmp_path / "job.tar").write_bytes(member.tobuf())
    with pytest.raises(InputError, match="over the limit"):
        read_runs([tmp_path / "job.tar"])


def test_an_interrupted_rank_that_first_lost_its_peer_has_a_row(tmp_path):
    log = tmp_path / "interrupted.log"
    log.write_text("""\
W0304 10:15:09.198000 700 torch/distributed/elastic/agent/server/api.py:758] Received 2 death signal
[rank1]: Traceback (most recent call last):
[rank1]:   File "/job/train.py", line 71, in <module>
[rank1]:     time.sleep(90)
[rank1]: KeyboardInterrupt
[rank0]: Traceback (most recent call last):
[rank0]:   File "/env/site-packages/torch/autograd/graph.py", line 1113, in _engine_run_backward
[rank0]:     return Variable._execution_engine.run_backward(
[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:561] Connection closed by peer [127.0.0.1]:26535

[rank0]: During handling of the above exception, another exception occurred:

[rank0]: Traceback (most recent call last):
[rank0]:   File "/job/train.py", line 49, in <module>
[rank0]:     loss.backward()
[rank0]: KeyboardInterrupt
""")
    verdict = root_cause(log)
    assert "interrupted with Ctrl-C" in verdict.headline
    assert verdict.culprits == ()
    rows = [(row.rank, row.action, row.stack[-1].line) for row in verdict.sites]
    assert rows == [(0, "lost a peer in backward", 49), (1, "was interrupted", 71)]
