"""Frozen training sets, one file per trainer. docs/training.md takes each to its training command."""
