"""The output folder. docs/format.md describes its files and what they guarantee."""
