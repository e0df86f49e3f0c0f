"""The contents of a workspace: the cache, the records, and the DuckDB snapshot of the records."""
