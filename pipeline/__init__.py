"""EAGLE-3 training data from your own model, with its reasoning and its exact tokens."""

__version__ = "0.2.0"
