"""Running Python functions in other processes: `on` and the pool, here or on a Dask cluster."""
