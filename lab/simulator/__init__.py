"""The real `run` command on a virtual clock, against stand-ins in its own process. A day takes minutes."""
