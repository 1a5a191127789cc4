"""`conversations`: ShareGPT's {from, value}, and SpecForge's {role, content}."""

from pipeline.prompts.formats import messages

KEYS = ("conversations", "conversation")
parse = messages.parse
