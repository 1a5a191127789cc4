"""Support for the demo, the tests and the benchmarks: environments, a real SGLang on the CPU, and a stand-in server."""
