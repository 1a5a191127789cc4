"""From a source to prompts, and the frozen plan. docs/sources.md describes the formats and the sampling."""
