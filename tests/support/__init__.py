"""What the tests and benchmarks build their inputs from."""
