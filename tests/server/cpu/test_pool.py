import numpy as np
import pytest

from gradwire_server.backends.cpu.pool import Pool


def test_the_pool_covers_a_range_once_even_from_within_itself():
    pool, seen = Pool(3), np.zeros((50, 70), int)

    def rows(top, bottom):
        def columns(left, right):
            seen[top:bottom, left:right] += 1

        pool.split(70, 9, columns)

    pool.split(50, 7, rows)
    assert (seen == 1).all()


def test_the_pool_raises_a_tasks_error_in_the_caller():
    with pytest.raises(ZeroDivisionError):
        Pool(3).split(10, 1, lambda start, stop: 1 / (start - 7))
