"""Datasets: locate them, index their files, and sample images from them."""
