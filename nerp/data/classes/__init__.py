"""Class lists: parse them, validate their names, match labels to them, and build prompt texts."""
