"""How large a row may be, and how far a file may expand when it is read."""

MAX_ROW = 16 << 20  # characters
MAX_EXPANSION = 1000  # times the file's size
ALWAYS_ALLOWED = 64 << 20  # bytes, whatever the file's size
VALUE_BYTES = 64  # Each line or value counts this much more than its text, about its size as a Python object.
TOO_LONG = f"longer than {MAX_ROW >> 20} million characters"


class BrokenFile(Exception):
    """The file cannot be read whole, so none of it is used. The message gives the cause and the cure."""


class Allowance:
    """Counts down the bytes to which one file may expand."""

    def __init__(self, file_size: int) -> None:
        self._left = max(ALWAYS_ALLOWED, MAX_EXPANSION * file_size)

    def check(self, size: int) -> None:
        if size > self._left:
            raise BrokenFile(
                f"it expands to more than {ALWAYS_ALLOWED >> 20} MB and more than {MAX_EXPANSION:,} times its size, "
                "which is the limit. If it really holds that much, save it as uncompressed JSONL."
            )

    def spend(self, size: int) -> None:
        self.check(size)
        self._left -= size
