"""One command that tests and times nerp on a GPU, and a bundle that runs it without network access."""
