"""Select devices and precisions, and share GPUs and CPU cores."""
