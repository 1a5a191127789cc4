"""Frozen training sets. `build` has the steps, and each trainer's format has a file. See docs/export.md."""
