"""No finalizer may run while another thread's frames are read."""

import gc

from pytest_distrepro._record.stacks import without_collection


def test_nothing_is_collected_meanwhile_and_the_programs_settings_return():
    before, collections = gc.get_threshold(), []
    with without_collection(), without_collection():
        gc.callbacks.append(note := lambda phase, _: collections.append(phase))
        kept = [[] for _ in range(10 * before[0])]
        gc.callbacks.remove(note)
    assert (collections, gc.get_threshold(), len(kept)) == ([], before, 10 * before[0])
