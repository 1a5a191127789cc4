"""The rules that judge replies and prompts. docs/rules.md describes them for users."""
