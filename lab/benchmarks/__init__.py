"""The parts of scripts/benchmark.py. Each is a function that takes a scratch folder and yields lines of figures."""
