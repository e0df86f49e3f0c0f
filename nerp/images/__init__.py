"""Decode image files into the 8-bit pixels that a backbone takes."""
