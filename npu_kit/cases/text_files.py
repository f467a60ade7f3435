"""Read text and YAML files as people type and save them."""

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from yaml import MarkedYAMLError
from yaml.reader import ReaderError

from npu_kit.errors import BadInput

MAX_BYTES = 4 * 2**20
_WIDE = re.compile("[\uff01-\uff5e\u00a0\u2000-\u200a\u202f\u205f\u3000]")


def plain(text: str) -> str:
    """Replace full-width letters and signs, and unusual spaces, by ASCII. A superscript stays, since 4² is not 42."""
    return _WIDE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)


def read_text(path: Path) -> str:
    """Return the text of a UTF-8, UTF-16 or UTF-32 file. Raise `BadInput` if it is unreadable or too large."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path} is past the limit of {MAX_BYTES // 2**20} MiB. Split it into smaller files.")
    return data.decode(json.detect_encoding(data), errors="replace")  # a comment may be in any encoding


def place_of(path: Path, mark: Any) -> str:
    return f"{path}, line {mark.line + 1}, column {mark.column + 1}"


@contextmanager
def as_yaml(path: Path, text: str) -> Iterator[None]:
    """Turn an error that the YAML parser raises in the block into `BadInput`, with its line and a hint."""
    try:
        yield
    except MarkedYAMLError as error:
        mark, problem = error.problem_mark, ", ".join(filter(None, (error.context, error.problem)))
        lines = "".join(text.split("\n")[max(mark.line - 1, 0) : mark.line + 1]) if mark else ""
        hints = {
            "Indent with spaces, not tabs.": "\t" in lines,
            "Remove the ``` lines.": "```" in lines,
            "Look for a full-width sign or a no-break space.": _WIDE.search(lines),
        }
        hint = "".join(f" {words}" for words, applies in hints.items() if applies)
        raise BadInput(f"{place_of(path, mark)}: Not valid YAML or JSON: {problem}.{hint}") from None
    except ReaderError as error:
        line_number = text.encode()[: error.position].count(b"\n") + 1
        raise BadInput(f"{path}, line {line_number}: Not a text file: {error.reason}. Save it as UTF-8.") from None
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply. Look for brackets that are never closed.") from None
