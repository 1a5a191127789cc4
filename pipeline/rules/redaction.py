"""Take credentials out of a config's `extra_body` before it is logged or written into an export."""

import re
from collections.abc import Mapping
from typing import Any

from pipeline.rules.secrets import holds_secret

_CREDENTIAL_NAME = re.compile(r"key|secret|passw|auth|credential|cookie|token$", re.IGNORECASE)


def without_credentials(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings without each text that looks like a secret, or that has a name such as `api_key`."""
    cleaned = {name: _cleaned(value) for name, value in settings.items()}
    return {name: value for name, value in cleaned.items() if not _is_credential(name, value)}


def _cleaned(value: Any) -> Any:
    """Return the value with the credentials removed from every mapping in it, at any depth."""
    if isinstance(value, list):
        return [_cleaned(item) for item in value]
    return without_credentials(value) if isinstance(value, dict) else value


def _is_credential(name: str, value: Any) -> bool:
    return isinstance(value, str | list) and bool(_CREDENTIAL_NAME.search(name) or holds_secret(str(value)))
