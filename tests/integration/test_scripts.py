"""`distrepro run` starts and ends a script as torchrun does."""

import gzip
import json
import zipfile
from textwrap import dedent

import pytest

from pytest_distrepro._launch.forkserver.messages import Job
from pytest_distrepro._launch.launcher import Launcher
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._rank.bodies import Script
from pytest_distrepro.cli import main

JOIN = """\
import os, sys, torch, torch.distributed as dist
os.chdir(os.path.dirname(__file__))
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
rank = dist.get_rank()
"""


@pytest.fixture(scope="module")
def launcher():
    with Launcher() as launcher:
        yield launcher


@pytest.fixture
def run_script(launcher, tmp_path):
    def run(source):
        (path := tmp_path / "train.py").write_text(JOIN + dedent(source))
        return launcher.run(WorldSpec(2, init=False), Job(Script(path, ())), lambda *_: None)

    return run


@pytest.mark.parametrize(
    ("last_line", "fails"),
    [
        ("sys.exit()", False),
        ("sys.exit(False)", False),
        ("os._exit(0)", False),
        ("sys.exit(3)", True),
        ("sys.exit('')", True),
        ("sys.exit([])", True),
        ("os._exit(3)", True),
    ],
)
def test_exit_statuses(last_line, fails, run_script):
    outcome = run_script(f"if rank == 1: {last_line}")
    assert [error.culprits for error in outcome.errors] == [(1,)] * fails


@pytest.mark.parametrize("error", ["type('Skipped', (Exception,), {})", "unittest.SkipTest"])
def test_a_script_cannot_skip(error, run_script):
    outcome = run_script(f"import unittest; raise {error}('too many bad batches')")
    assert "too many bad batches (on ranks 0-1)" in outcome.report


def test_a_traceback_from_torch_shows_none_of_our_hooks(run_script):
    report = run_script("dist.broadcast(torch.ones(1), group_src=7)").report
    assert "distributed_c10d.py" in report
    assert "pytest_distrepro/" not in report


LEFT_OPEN = """
    import gzip, logging, logging.handlers, multiprocessing, tempfile, zipfile, sibling

    class Summary:
        def __del__(self):
            with open(f"summary{rank}", "w") as file:
                file.write(LATER)

    def save(started):
        started.wait()
        open(f"checkpoint{rank}", "w").write("weights")

    metrics = open(f"metrics{rank}", "w")
    metrics.write("step,loss")
    sibling.samples = gzip.open(f"samples{rank}", "wt")
    sibling.samples.write("text")
    archive = zipfile.ZipFile(f"archive{rank}", "w")
    archive.writestr("member", "")
    scratch = tempfile.TemporaryDirectory(prefix="scratch", dir=".")
    buffered = logging.handlers.MemoryHandler(100, target=logging.FileHandler(f"log{rank}"))
    logging.getLogger().addHandler(buffered)
    logging.warning("done")
    exiting = multiprocessing.Event()
    multiprocessing.get_context("fork").Process(target=save, args=(exiting,)).start()
    __import__("atexit").register(exiting.set)
"""


@pytest.mark.parametrize(
    ("ending", "summary"),
    [("summary, LATER = Summary(), 'best'", ["best"] * 2), ("torch.kept = save", [])],
    ids=["freed", "held_by_a_library"],
)
def test_what_a_script_leaves_open_is_written(ending, summary, run_script, tmp_path):
    (tmp_path / "sibling.py").touch()
    assert not run_script(f"{LEFT_OPEN}    {ending}").errors
    for rank in range(2):
        assert (tmp_path / f"metrics{rank}").read_text() == "step,loss"
        assert (tmp_path / f"log{rank}").read_text() == "done\n"
        assert (tmp_path / f"checkpoint{rank}").read_text() == "weights"
        assert gzip.decompress((tmp_path / f"samples{rank}").read_bytes()) == b"text"
        assert zipfile.ZipFile(tmp_path / f"archive{rank}").namelist() == ["member"]
    assert [file.read_text() for file in tmp_path.glob("summary*")] == summary
    assert not list(tmp_path.glob("scratch*"))


@pytest.mark.parametrize("ending", ["", "raise KeyError"])
def test_threads_and_then_handlers_pickle_from_main(ending, run_script):
    outcome = run_script(f"""
        import atexit, pickle, threading

        class Config: ...

        def save(who):
            threading.main_thread().join() if who == "thread" else None
            print(who, type(pickle.loads(pickle.dumps(Config()))).__module__)

        atexit.register(save, "handler")
        threading.Thread(target=save, args=("thread",)).start()
        sys.excepthook = lambda *_: print("hook")
        {ending}
    """)
    hook = "hook\n" if ending else ""
    assert outcome.run.ranks[1].stdout == f"{hook}thread __main__\nhandler __main__\n"


def test_a_handler_that_communicates_is_checked(run_script):
    outcome = run_script("if rank: __import__('atexit').register(dist.barrier)")
    assert outcome.errors[0].kind == "missing_rank"


def test_forked_children_exit_as_under_python(run_script):
    outcome = run_script("""
        statuses = []
        for ending in ("sys.exit(0)", "sys.exit(7)", "os._exit(0)", "{}['lost']", "pass"):
            if not (child := os.fork()):
                exec(ending)
                break
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        else:
            print(statuses)
    """)
    assert not outcome.errors
    assert outcome.run.ranks[0].stdout == "[0, 7, 0, 1, 0]\n"
    assert "KeyError: 'lost'" in outcome.run.ranks[0].stderr


MODULE = """
import sys, torch.distributed as dist
from . import NAME

dist.init_process_group("gloo")
dist.barrier()
print(NAME, __name__, __spec__.name, sys.argv[0] == __file__, sys.argv[1:])
"""


@pytest.mark.usefixtures("warm_starts")
def test_a_module(tmp_path, monkeypatch, capsys):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "__init__.py").write_text("NAME = 'relative'")
    (tmp_path / "package" / "train.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    assert main(["run", "-m", "package.train", "-m", "1"]) == 0
    assert "[rank 1] relative __main__ package.train True ['-m', '1']" in capsys.readouterr().out


SCRIPT = """
import sys, torch, torch.distributed as dist
from sibling import SIZE

if __name__ == "__main__":
    dist.init_process_group("gloo")
    print("arguments", sys.argv[1:])
    if dist.get_rank() or "--fixed" in sys.argv:
        dist.all_reduce(torch.ones(SIZE))
    sys.exit(0)
"""


def test_run_command(tmp_path, capsys, warm_starts):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "sibling.py").write_text("SIZE = 3\n")
    script, kept = str(tmp_path / "train.py"), tmp_path / "kept"

    assert main(["run", "--ranks", "3", "--json", "--artifacts", str(kept), script]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["kind"], finding["culprits"]) == ("missing_rank", [0])
    assert [frame["line"] for frame in finding["sites"][1]["stack"]] == [9]
    assert (kept / "train.py" / "run.json").is_file()

    assert main(["run", script, "--fixed", "--json"]) == 0
    assert "[rank 1] arguments ['--fixed', '--json']" in capsys.readouterr().out


def test_run_command_does_not_pass_what_it_could_not_see(tmp_path, capsys, warm_starts):
    (tmp_path / "alone.py").write_text("print('no group')")
    assert main(["run", "--ranks", "1", str(tmp_path / "alone.py")]) == 2
    assert "nothing was checked" in capsys.readouterr().err
