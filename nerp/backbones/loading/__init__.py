"""Resolve a backbone's name to its configuration and weight files."""
