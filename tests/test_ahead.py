import threading

import pytest

from streamsgd.ahead import Ahead, ahead


def test_items_come_in_order_and_an_error_in_its_place():
    coming = ahead(1 // n for n in (1, -1, 0, 1))
    assert [next(coming), next(coming)] == [1, -1]
    with pytest.raises(ZeroDivisionError):
        next(coming)


def test_a_late_item_is_not_waited_for():
    made = threading.Event()
    with Ahead(made.wait() for _ in range(1)) as coming:
        is_early = coming.comes_within(0.01)
        made.set()
        assert (is_early, coming.comes_within(60), list(coming)) == (False, True, [True])
