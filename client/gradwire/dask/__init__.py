"""The value and gradient of a loss that is summed over the row blocks of Dask arrays, on dask.distributed.

    with gradwire.dask.Cluster() as cluster:
        step = cluster.value_and_grad(loss, x, y)
        value, gradient = step(w)

Only the names in `__all__` are public.
"""

from gradwire._adapters.extras import require

require("dask", "distributed")

from gradwire.dask._cluster import Cluster, Step

__all__ = ["Cluster", "Step"]
