import multiprocessing
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import cloudpickle
import pytest

from pytest_distrepro import _virtual


@pytest.fixture(scope="session")
def environment_with():
    """Gives the environment of a process with so many virtual cards."""
    if reason := _virtual.obstacle():
        pytest.skip(reason)

    def environment(cards, *, weightless=False, **extra):
        one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        given = {**os.environ, **one_thread, "GLOO_SOCKET_IFNAME": "lo", **extra}
        given.pop("CUDA_VISIBLE_DEVICES", None)
        return given | _virtual.variables(cards, given, print, weightless=weightless)

    return environment


@contextmanager
def template_process(environment_with, weightless):
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, Path(__file__).with_name("forking.py"), str(theirs.fileno())]
    environment = environment_with(1, weightless=weightless, PYTORCH_NVML_BASED_CUDA_CHECK="1")
    with subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        yield ours
        ours.send(None)


@pytest.fixture(scope="session")
def template(environment_with):
    with template_process(environment_with, weightless=False) as connection:
        yield connection


@pytest.fixture(scope="session")
def weightless_template(environment_with):
    with template_process(environment_with, weightless=True) as connection:
        yield connection


@pytest.fixture
def on_ranks(template, request):
    """`@on_ranks(n)` runs `function(rank, store)` at once in n processes, which see n cards."""
    cloudpickle.register_pickle_by_value(request.module)

    def decorator(ranks, **environment):
        def run(function):
            template.send((cloudpickle.dumps((function, environment)), ranks))
            if failure := template.recv():
                pytest.fail(failure, pytrace=False)

        return run

    yield decorator
    cloudpickle.unregister_pickle_by_value(request.module)


@pytest.fixture
def on_a_card(on_ranks):
    """`@on_a_card` runs `function()` at once in one process, which sees two cards."""
    return lambda function: on_ranks(1, **{_virtual.CARDS_VARIABLE: "2"})(lambda *_: function())
