import threading
from queue import Empty, SimpleQueue

import pytest

from vissl_tb.common.worker import get_within

from support.processes import wait_for


@pytest.mark.parametrize("seconds", [0, 1e-9])
def test_a_wait_ends_even_if_its_time_is_up_as_it_begins(seconds):
    queue, taken, timeouts = SimpleQueue(), [], []

    def take_and_wait():
        for item in range(2000):
            queue.put(item)
            taken.append(get_within(queue, seconds))
            try:
                get_within(queue, seconds)
            except Empty:
                timeouts.append(item)

    threading.Thread(target=take_and_wait, daemon=True).start()
    wait_for(lambda: len(timeouts) == 2000)
    assert taken == list(range(2000))
