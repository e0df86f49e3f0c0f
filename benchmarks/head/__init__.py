"""The pool head and NeRP on sixteen datasets, from cached features."""
