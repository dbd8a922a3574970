"""devsel for other tools. `devsel.integrations.dask` is the public one."""
