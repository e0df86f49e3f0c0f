"""Helpers that depend on no other layer: arrays, files, hashing, processes and text formats."""
