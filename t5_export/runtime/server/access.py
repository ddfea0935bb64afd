"""Who may call: whoever shows one of the keys in --api_key_file."""

import base64
import hmac
from collections.abc import Mapping, Sequence

from .errors import Refusal


def require_key(headers: Mapping[str, str], keys: Sequence[bytes]) -> None:
    shown = _shown_key(headers)
    if not any(hmac.compare_digest(shown, key) for key in keys):
        raise Refusal(401, "the API key is missing or wrong: send the header `Authorization: Bearer KEY`")


def _shown_key(headers: Mapping[str, str]) -> bytes:
    scheme, _, value = headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode(errors="replace")
    # A browser can only ask for a password, and then adds it even to requests that other sites make.
    if scheme.lower() == "basic" and headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin"):
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return b""
