"""The version of each reader. A plan that an older, faulty version drew is drawn again."""

# A reader is a kind of file or a format of rows. When you correct a reader so that some file gives other prompts, add
# a phrase to its entry, such as "quoted line breaks in a CSV are now kept". Each phrase raises the version by one.
CORRECTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("json", "table", "text", "log", "columnar"), ()),
    **dict.fromkeys(("messages", "sharegpt", "swe_agent", "glaive", "turns", "alpaca", "prompt"), ()),
}
VERSIONS = {reader: len(corrections) + 1 for reader, corrections in CORRECTIONS.items()}


def corrections_since(readers: dict[str, int]) -> list[str]:
    """Return a phrase for each correction since these versions. Plans of earlier releases record no versions."""
    if not readers:
        return ["an earlier release misread some logs, tables and columns"]
    return [phrase for reader, version in readers.items() for phrase in CORRECTIONS.get(reader, ())[version - 1 :]]
