"""Other people's text, made safe to show."""

import re

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """With control characters spelled out, so that they cannot act on a terminal or break a page."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))
