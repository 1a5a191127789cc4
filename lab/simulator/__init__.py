"""Run the real `run` command on a virtual clock, against stand-ins in the same process.

A simulated day takes minutes.
"""
