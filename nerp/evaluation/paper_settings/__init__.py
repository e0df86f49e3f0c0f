"""Import the settings of the NeRP authors' repository, from a local clone."""
