"""From the rows of a source to prompts. docs/sources.md describes the formats."""
