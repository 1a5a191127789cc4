"""Put a source's tools into OpenAI's form, with schemas that SGLang accepts.

SGLang refuses a request unless each `parameters` is valid JSON Schema 2020-12. A valid schema is never altered.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from pipeline.sources.transcript import Unusable, check_depth, decoded, fields_of, listed, structured

Tool = dict[str, Any]
_SCHEMA_KEYS = ("input_schema", "parametersJsonSchema", "parameters_json_schema")  # Anthropic's and Gemini's
_TYPE_NAMES = {
    "string": "str text char varchar enum uuid date datetime time timestamp bytes binary",
    "integer": "int uint long short bigint smallint tinyint",
    "number": "float double decimal real numeric num",
    "boolean": "bool",
    "array": "list tuple set arr arraylist sequence",
    "object": "dict map hashmap mapping",
    "null": "none",
}
_TYPES = {alias: name for name, aliases in _TYPE_NAMES.items() for alias in (name, *aliases.split())}
_ONE_SCHEMA = ("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames")
_LIST_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
_MAP_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_KEYWORD_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("description", "title", "format", "pattern"), (str,)),
    **dict.fromkeys(("enum", "examples", "required", *_LIST_OF_SCHEMAS), (list,)),
    **dict.fromkeys(_MAP_OF_SCHEMAS, (dict,)),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), (int, float)),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), (int, float)),
    **dict.fromkeys(("uniqueItems", "deprecated"), (bool,)),
}


def declared_tools(declared: Sequence[Any], notes: set[str]) -> list[Tool]:
    """Return each tool once, as {"type": "function", "function": ...}. The prompt's id is made from this form."""
    tools: dict[str, Tool] = {}
    for tool in (tool for entry in declared for tool in _tools_in(decoded(entry, "a tool"))):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Unusable("a tool has no name")
        if function["name"] in tools:
            notes.add("a tool declared twice is sent once")
        elif function is tool:
            bare = {key: value for key, value in function.items() if (key, value) != ("type", "function")}
            tools[function["name"]] = {"type": "function", "function": bare}
        else:
            tools[function["name"]] = {"type": "function", **tool}
    check_depth(tools)
    return list(tools.values())


def _tools_in(entry: Any) -> list[Any]:
    """Return the tools in one entry of the list. Gemini lists several functions in one entry."""
    fields = fields_of(entry)
    return listed(fields.get("functiondeclarations", fields.get("function_declarations", [entry])), "tools")


def as_json(tools: list[Tool]) -> str | None:
    try:
        return json.dumps(tools, ensure_ascii=False, allow_nan=False, separators=(",", ":")) if tools else None
    except (ValueError, TypeError):
        raise Unusable("a tool holds a value that JSON cannot (NaN, Infinity or a date)") from None


def with_valid_schema(tool: Tool) -> Tool:
    function = dict(tool["function"])
    if "parameters" not in function and (other_name := next(filter(function.__contains__, _SCHEMA_KEYS), None)):
        function["parameters"] = function.pop(other_name)
        function = {key: value for key, value in function.items() if key not in ("type", "cache_control")}
    if function.get("parameters") is not None:
        parameters = structured(function["parameters"])
        check_depth(parameters)
        function["parameters"] = _schema(_as_object(parameters))
    return {**tool, "function": function}


def _as_object(parameters: Any) -> Any:
    """Return an object's schema for parameters that have none around them, as xLAM gives them by name or in a list."""
    if isinstance(parameters, list) and all(isinstance(item, dict) and "name" in item for item in parameters):
        parameters = {str(item["name"]): {k: v for k, v in item.items() if k != "name"} for item in parameters}
    elif not parameters or not isinstance(parameters, dict):
        return {}
    elif not all(isinstance(item, dict) and isinstance(item.get("type"), str) for item in parameters.values()):
        return parameters
    optional = {name for name, it in parameters.items() if "default" in it or "optional" in str(it.get("type")).lower()}
    properties = {name: {"required": name not in optional, **item} for name, item in parameters.items()}
    return {"type": "object", "properties": properties}


def _schema(schema: Any) -> Any:
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):  # "city": "string"
        schema = {"type": schema} if isinstance(schema, str) else {}
    result: dict[str, Any] = {}
    for key, value in schema.items():
        if key == "items" and isinstance(value, list):  # Older versions of JSON Schema describe a tuple this way.
            key = "prefixItems"
        if key in _KEYWORD_TYPES and type(value) not in _KEYWORD_TYPES[key]:
            continue
        if key in _ONE_SCHEMA:
            value = _schema(value)
        elif key in _LIST_OF_SCHEMAS:
            value = [_schema(item) for item in value]
        elif key in _MAP_OF_SCHEMAS:
            value = {name: _schema(item) for name, item in value.items()}
        elif key == "type":
            value = _type(value)
        if value or key not in ("type", *_LIST_OF_SCHEMAS):  # These keywords must not be empty.
            result[key] = value
    properties = schema["properties"] if "properties" in result else {}
    flagged = [name for name, it in properties.items() if isinstance(it, dict) and it.get("required") in (True, "true")]
    if flagged or "required" in result:  # A property's `"required": true` belongs in its parent's list.
        names = [name for name in result.get("required", []) if isinstance(name, str)]
        result["required"] = list(dict.fromkeys(names + flagged))
    return result


def _type(written: Any) -> str | list[str] | None:
    """Return JSON Schema's name for a type such as `int32` or `str, optional`. None means that any value is allowed."""
    if isinstance(written, list):
        names = [_type(str(item)) for item in written]
        return None if None in names else list(dict.fromkeys(map(str, names)))
    words = re.findall(r"[a-z]+", str(written).lower()) if written else []
    return _TYPES.get(next((word for word in words if word != "optional"), ""))
