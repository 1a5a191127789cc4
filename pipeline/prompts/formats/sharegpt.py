"""`conversations`: ShareGPT's {from, value}, and SpecForge's {role, content}."""

from pipeline.prompts.formats import messages

KEYS = ("conversations", "conversation")
ORDER = 20
parse = messages.parse
