"""Take credentials out of a config's `extra_body` before it is logged or written into an export."""

import re
from collections.abc import Mapping
from typing import Any

from pipeline.rules.secrets import holds_secret

_CREDENTIAL_NAME = re.compile(r"key|secret|passw|auth|credential|cookie|token$", re.IGNORECASE)


def without_credentials(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings without each text that looks like a secret, or that has a name such as `api_key`."""
    kept = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            kept[name] = without_credentials(value)
        elif not isinstance(value, str | list) or not (_CREDENTIAL_NAME.search(name) or holds_secret(str(value))):
            kept[name] = value
    return kept
