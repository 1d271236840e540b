"""`inpaint`: method selection, tiling and the Dask backend."""
