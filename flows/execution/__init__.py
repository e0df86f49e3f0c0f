"""Where flows run: in this process, under a Prefect server, or on a Dask cluster."""
