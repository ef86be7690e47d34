"""Nodes prove to each other that they have the job's key, over loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_distrepro._launch.cluster.link import NodeError, NodeLink


@pytest.fixture
def links():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        caller = NodeLink(socket.create_connection(listener.getsockname()), "node 0", 60)
        callee = NodeLink(listener.accept()[0], "a caller", 60)
    yield caller, callee
    caller.close()
    callee.close()


def greet(links, keys):
    with ThreadPoolExecutor(2) as pool:
        return [
            pool.submit(link.authenticate, key, 60, is_caller=link is links[0])
            for link, key in zip(links, keys, strict=True)
        ]


def test_nodes_with_one_key_talk(links):
    assert [greeting.exception() for greeting in greet(links, [b"key", b"key"])] == [None, None]
    links[0].send({"host": "a"})
    assert links[1].receive() == {"host": "a"}


def test_a_node_of_another_job_is_turned_away(links):
    for greeting in greet(links, [b"another job's", b"key"]):
        with pytest.raises(NodeError, match="did not show this job's key"):
            greeting.result()


def test_a_silent_caller_is_turned_away(links):
    with pytest.raises(NodeError, match="a caller did not show"):
        links[1].authenticate(b"key", 0.05, is_caller=False)
