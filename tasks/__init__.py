"""The pipeline's stages, which are Prefect tasks in a flow run. Each is a thin layer over the library."""
