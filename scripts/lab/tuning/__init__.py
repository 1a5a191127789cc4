"""scripts/tune_server.py: which settings to try, and how each is measured."""
