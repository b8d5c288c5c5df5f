"""Which spare buffer is lent."""

import pytest

from blazarr.engine import scratch
from blazarr.engine.scratch import Scratch

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _no_spares(monkeypatch):
    monkeypatch.setattr(scratch, "_spare", [])


def lent_together(*lengths):
    """The arrays behind what is lent to as many users at once."""
    with Scratch() as each:
        return [each.take(length).obj for length in lengths]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2), (1, 2, 0)])
def test_the_same_needs_in_another_order_take_no_new_memory(order):
    lengths = [3 * MIB, 4 * MIB, 6 * MIB]
    first = lent_together(*lengths)
    again = lent_together(*[lengths[place] for place in order])
    assert [id(each) for each in again] == [id(first[place]) for place in order]


def test_a_buffer_that_is_too_short_is_replaced():
    for length in range(2 * MIB, 8 * MIB, MIB):
        assert lent_together(length)[0].nbytes >= length
    assert len(scratch._spare) == 1


def test_the_buffer_that_was_used_last_is_lent_first():
    with Scratch() as later:
        warm = later.take(MIB).obj
        lent_together(MIB)
    assert lent_together(MIB)[0] is warm


def test_large_buffers_are_kept_up_to_a_total(monkeypatch):
    monkeypatch.setattr(scratch, "_KEPT_BYTES", 50 * MIB)
    first = lent_together(20 * MIB, 20 * MIB, 20 * MIB)
    again = lent_together(20 * MIB, 20 * MIB, 20 * MIB)
    assert len(set(map(id, first)) & set(map(id, again))) == 2


def test_a_huge_buffer_is_freed_however_many_cores_there_are(monkeypatch):
    monkeypatch.setattr(scratch, "_KEPT_BYTES", 5000 * MIB)
    lent_together(40 * MIB)
    assert scratch._spare == []


def test_large_buffers_leave_room_for_usual_ones(monkeypatch):
    monkeypatch.setattr(scratch, "_KEPT_BYTES", 21 * MIB)
    lent_together(20 * MIB)
    first = lent_together(20 * MIB, 3 * MIB)[1]
    assert lent_together(3 * MIB)[0] is first
