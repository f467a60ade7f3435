"""Text as people type it."""

import re
import unicodedata

_WIDE = re.compile("[\uff01-\uff5e\u00a0\u2000-\u200a\u202f\u205f\u3000]")


def plain(text: str) -> str:
    """Full-width letters and signs, and unusual spaces, as ASCII. A superscript stays: 4² is not 42."""
    return _WIDE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
