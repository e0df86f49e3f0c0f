"""Benchmarks of each stage of nerp against the fastest alternative, timed in the same process."""
