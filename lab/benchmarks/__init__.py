"""The benchmarks of scripts/benchmark.py. Each takes a scratch folder and yields lines of figures."""
