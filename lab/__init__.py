"""What the demo, the tests and the benchmarks stand on: environments, a real SGLang on the CPU, and a stand-in."""
