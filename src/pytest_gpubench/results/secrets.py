"""Keeps tokens out of reports, which get attached to public CI runs."""

from __future__ import annotations

import os
import re

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY|(^|_)(KEY|PAT|PASS))(_|$)", re.I
)
_SECRET_SHAPE = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|\bgh[pousr]_[A-Za-z0-9]{30,}|\bgithub_pat_\w{30,}|\bglpat-[\w-]{20,}"
    r"|(?<=://)[^\s/@:]{0,200}:[^\s/@]{1,200}(?=@)"
)
# A shorter value is a flag or a word, and replacing it would garble the text.
_SHORTEST_SECRET = 8


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def redact(text: str) -> str:
    """Blank the values of secret variables, well-known kinds of token, and passwords in URLs."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and is_secret(name):
            text = text.replace(value, "***")
    return _SECRET_SHAPE.sub("***", text)
