"""A source's tools in OpenAI's form, with schemas that SGLang accepts.

SGLang refuses a request unless each `parameters` is valid JSON Schema 2020-12. A valid schema is never altered.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from pipeline.sources.transcript import Unusable, check_depth, decoded, listed, lower_keys, structured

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
    **dict.fromkeys(("enum", "examples", *_LIST_OF_SCHEMAS), (list,)),
    **dict.fromkeys(_MAP_OF_SCHEMAS, (dict,)),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), (int, float)),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), (int, float)),
    **dict.fromkeys(("uniqueItems", "deprecated"), (bool,)),
}


def declared_tools(declared: Sequence[Any], notes: set[str]) -> list[Tool]:
    """Each tool once, as {"type": "function", "function": ...}. The prompt's id is made from this form."""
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
    """Gemini lists several functions in one tool."""
    fields = lower_keys(entry) if isinstance(entry, dict) else {}
    return listed(fields.get("functiondeclarations", fields.get("function_declarations", [entry])), "tools")


def as_json(tools: list[Tool]) -> str | None:
    if not tools:
        return None
    try:
        return json.dumps(tools, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (ValueError, TypeError):
        raise Unusable("a tool holds a value that JSON cannot (NaN, Infinity or a date)") from None


def mended(tool: Tool) -> Tool:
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
    """xLAM and others give the parameters themselves, by name or in a list, and no schema around them."""
    if isinstance(parameters, list) and all(isinstance(item, dict) and "name" in item for item in parameters):
        by_name = {str(item["name"]): {k: v for k, v in item.items() if k != "name"} for item in parameters}
    elif isinstance(parameters, dict) and parameters and all(map(_has_a_type, parameters.values())):
        by_name = parameters
    else:
        return parameters if isinstance(parameters, dict) else {}
    properties = {name: {"required": not _is_optional(item), **item} for name, item in by_name.items()}
    return {"type": "object", "properties": properties}


def _has_a_type(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def _is_optional(parameter: dict[str, Any]) -> bool:
    return "optional" in str(parameter.get("type")).lower() or "default" in parameter


def _schema(schema: Any) -> Any:
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):  # "city": "string"
        schema = {"type": schema} if isinstance(schema, str) else {}
    result: dict[str, Any] = {}
    for key, value in schema.items():
        if key in _KEYWORD_TYPES and type(value) not in _KEYWORD_TYPES[key]:
            continue
        if key == "type":
            if names := _type(value):
                result[key] = names
        elif key == "required":
            if isinstance(value, list):
                result[key] = value
        elif key == "items" and isinstance(value, list):  # older drafts describe a tuple this way
            if value:
                result["prefixItems"] = [_schema(item) for item in value]
        elif key in _ONE_SCHEMA:
            result[key] = _schema(value)
        elif key in _LIST_OF_SCHEMAS:
            if value:
                result[key] = [_schema(item) for item in value]
        elif key in _MAP_OF_SCHEMAS:
            result[key] = {name: _schema(item) for name, item in value.items()}
        else:
            result[key] = value
    if (required := _required(schema)) or "required" in result:
        result["required"] = required
    return result


def _required(schema: dict[str, Any]) -> list[str]:
    """The schema's own list, then each property that says `"required": true`."""
    own, properties = schema.get("required"), schema.get("properties")
    names = [name for name in own if isinstance(name, str)] if isinstance(own, list) else []
    for name, item in properties.items() if isinstance(properties, dict) else ():
        if isinstance(item, dict) and item.get("required") in (True, "true"):
            names.append(name)
    return list(dict.fromkeys(names))


def _type(written: Any) -> str | list[str] | None:
    """JSON Schema's name for a type such as `int32`, `List[float]` or `str, optional`. None allows any value."""
    if isinstance(written, list):
        names = [_type(str(item)) for item in written]
        return None if None in names else list(dict.fromkeys(map(str, names)))
    words = re.findall(r"[a-z]+", str(written).lower()) if written else []
    first = next((word for word in words if word != "optional"), "")
    return _TYPES.get(first)
