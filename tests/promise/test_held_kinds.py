"""What `hold` would turn into something else is refused."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gradwire

M = np.array([[2.0, 1], [0, 4]])


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("kind", [pd.DataFrame, lambda m: pd.Series(m[0]), xr.DataArray, np.matrix, np.ma.array])
def test_hold_refuses_an_array_with_rules_of_its_own(local, kind):
    for data in kind(M), [kind(M)] * 2:
        with pytest.raises(gradwire.InvalidArgumentError, match=r"hold: .*; use (to_numpy|np.asarray|.filled)"):
            local.hold(data)


def test_held_rows_may_be_keys(local):
    def loss(w, rows):
        return sum({row.tobytes(): row @ w for row in rows}.values())

    assert local.grad(loss)(M[0], local.hold(M[[0, 1, 0]])).tolist() == [2, 5]
