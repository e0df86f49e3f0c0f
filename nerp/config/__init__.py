"""Settings: their declarations, their sources, and their form as flags and deployment parameters."""
