import gc

from calib.runtime.resources import quick_collections


def is_collected(thing):
    return any(each is thing for each in gc.get_objects())


def test_objects_are_hidden_from_the_collector_only_meanwhile():
    thing = []
    with quick_collections():
        assert not is_collected(thing)
    assert is_collected(thing)


def test_what_the_host_program_froze_stays_frozen():
    frozen = []
    gc.freeze()
    try:
        later = []
        with quick_collections():
            pass
        assert not is_collected(frozen)
        assert is_collected(later)
    finally:
        gc.unfreeze()
