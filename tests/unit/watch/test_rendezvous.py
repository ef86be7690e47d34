"""Which processes are of one world, by the address of their store."""

import pytest

from pytest_distrepro._attach import rendezvous

ADDRESSES = {"a": {"192.0.2.1", "198.51.100.1"}, "b": {"192.0.2.2"}, "c": {"192.0.2.3"}}


@pytest.mark.parametrize(
    ("one", "other", "is_one_world"),
    [
        (("a", "192.0.2.1"), ("b", "192.0.2.1"), True),
        (("a", "127.0.0.1"), ("b", "192.0.2.1"), True),
        (("a", "0.0.0.0"), ("b", "192.0.2.1"), True),
        (("a", "192.0.2.1"), ("b", "198.51.100.1"), True),
        (("a", "192.0.2.1"), ("a", "127.0.0.1"), True),
        (("a", "127.0.0.1"), ("b", "127.0.0.1"), False),
        (("a", "192.0.2.1"), ("b", "192.0.2.2"), False),
        (("a", "192.0.2.1"), ("c", "192.0.2.2"), False),
        (("c", "192.0.2.1"), ("c", "192.0.2.2"), False),
    ],
)
def test_one_port_on_two_hosts_is_two_stores(monkeypatch, one, other, is_one_world):
    def meeting_place(host, master):
        monkeypatch.setattr(rendezvous, "_network", lambda: host)
        monkeypatch.setattr(rendezvous, "_own_addresses", lambda: frozenset(ADDRESSES[host]))
        return rendezvous.rendezvous_of({"init_method": f"tcp://{master}:29500"})

    first, second = meeting_place(*one), meeting_place(*other)
    assert first.admits(second) == second.admits(first) == is_one_world
