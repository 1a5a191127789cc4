"""How SGLang rewrites a tool before its chat template sees it. This differs by version, so the probe tries each way."""

from dataclasses import dataclass
from typing import Any

_ALIASES = {
    **{"bool": "boolean", "dict": "object", "double": "number", "float": "number", "int": "integer"},
    **{"list": "array", "str": "string", "tuple": "array"},
}


@dataclass(frozen=True)
class ToolStyle:
    fills_in_strict: bool = False  # and puts the keys in its own order
    adds_defer_loading: bool = False
    renames_types: bool = False

    def applied(self, tool: dict[str, Any]) -> dict[str, Any]:
        given = tool["function"]
        known = {
            "description": None,
            "name": None,
            "parameters": None,
            **({"strict": False} if self.fills_in_strict else {}),
        }
        kept = {key: value for key, value in given.items() if key in (*known, "strict")}
        function = {**known, **kept} if self.fills_in_strict else {**kept, **known, **kept}
        if self.renames_types:
            function["parameters"] = _with_standard_types(function["parameters"])
        return {
            "type": "function",
            "function": function,
            **({"defer_loading": None} if self.adds_defer_loading else {}),
        }


# SGLang 1.0.1, 0.5.23, 0.5.9, and the mixture of the last two.
STYLES = (ToolStyle(), ToolStyle(False, True), ToolStyle(True, False), ToolStyle(True, True))


def _with_standard_types(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_standard_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _ALIASES.get(value.lower(), value)
        if key == "type" and isinstance(value, str)
        else _with_standard_types(value)
        for key, value in schema.items()
    }
