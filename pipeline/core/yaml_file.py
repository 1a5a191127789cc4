"""Read a YAML file that a user wrote, and refuse it clearly if it is unreadable, ambiguous or too large."""

from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any

import yaml

from pipeline.core.errors import UsageError

MOST_CHARACTERS = 1_000_000  # this limits both the file, and its content with every alias written out


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build a mapping, but refuse the two mistakes with which YAML would silently lose a value."""
        seen = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
            if node.flow_style and _has_no_colon(value):
                problem = (
                    "an entry between { and } is not `key: value`. Put a space after each colon, write numbers "
                    "without commas, and put quotes around a text that has a comma"
                )
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        # A key with nothing after it is left out, so that it gets its default.
        return {key: value for key, value in super().construct_mapping(node, deep).items() if value is not None}


def _has_no_colon(value: yaml.Node) -> bool:
    """Return whether a value is empty because its key stands alone. YAML reads {count: 10,000} as 10 and a key 000."""
    start = value.start_mark
    return start.index == value.end_mark.index and not str(start.buffer).endswith(":", 0, start.pointer)


class _TextLoader(_Loader):
    yaml_implicit_resolvers = {}  # noqa: RUF012 (PyYAML declares this attribute; with no resolvers, every value is text)


def read_yaml(
    path: Path, flag: str, *, all_text: bool = False, adjust: Callable[[yaml.Node], None] = lambda _: None
) -> Any:
    """Return the content of the YAML file that `flag` names, or raise UsageError.

    With `all_text`, every value is a string, as on a command line. `adjust` may change the parsed nodes before they
    become Python values. No message quotes a line of the file, because the line may hold a key.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MOST_CHARACTERS + 1)
        refuse_too_large(content, path, flag)
        loader = (_TextLoader if all_text else _Loader)(content)
        document = loader.get_single_node()
        if document is None:
            return None
        refuse_too_large(document, path, flag)  # aliases take no memory until the values are built
        adjust(document)
        return loader.construct_document(document)
    except OSError as error:
        raise UsageError(f"Cannot read the config {path}: {error.strerror}. Check {flag}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        has_odd_space = b"\t" in content or "\N{NO-BREAK SPACE}".encode() in content
        hint = " The file has tabs or no-break spaces, and YAML needs ordinary spaces." if has_odd_space else ""
        raise UsageError(f"{path}, line {line}: {error.problem}. Fix the YAML there.{hint}") from None
    # PyYAML raises the last three for a value that does not fit its tag, such as `!!bool maybe`.
    except (yaml.YAMLError, RecursionError, ValueError, LookupError, AttributeError) as error:
        raise UsageError(f"{path} is not YAML ({str(error).splitlines()[0]:.100}). Save it as YAML in UTF-8.") from None


def refuse_too_large(content: Any, path: Path, flag: str) -> None:
    """Raise UsageError if bytes, YAML nodes or plain values hold more than MOST_CHARACTERS.

    Counting stops at the limit, so an alias that contains itself is refused too.
    """
    size, waiting = 0, [content]
    while waiting and size <= MOST_CHARACTERS:
        value = waiting.pop()
        value = value.value if isinstance(value, yaml.Node) else value
        size += len(value) if isinstance(value, Sized) else 0
        if isinstance(value, dict | list | tuple):
            waiting += value.items() if isinstance(value, dict) else value
    if size > MOST_CHARACTERS:
        raise UsageError(
            f"{path} is too large. A config may have {MOST_CHARACTERS:,} characters, with its aliases (*name) and "
            f"inherited settings written out. Check {flag}, and look for aliases that hold aliases."
        )
