"""From a source's prompts to the frozen plan. docs/sources.md describes the sampling."""
