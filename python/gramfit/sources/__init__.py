"""Sources of rows: memory, streams of batches, pyarrow, polars and Dask."""
