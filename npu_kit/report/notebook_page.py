"""Render an executed notebook as a page that opens offline, and without Jupyter."""

import json
import re
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from markupsafe import Markup

from npu_kit.errors import BadInput
from npu_kit.report.display import TEMPLATES
from npu_kit.runs.folder import ensure_ours
from npu_kit.runs.records import Record, title_of

_COLOUR_CODES = re.compile(r"\x1b\[[\d;]*m")


@cache
def _markdown() -> Any:
    from latex2mathml.converter import convert  # slow to import, and most reports have no notebooks
    from markdown_it import MarkdownIt
    from mdit_py_plugins.dollarmath import dollarmath_plugin

    def formula(latex: str, options: dict[str, Any]) -> str:
        with suppress(Exception):
            return convert(latex.replace("<", r"\lt "), display="block" if options["display_mode"] else "inline")
        return Markup.escape(latex)

    return MarkdownIt("js-default").use(dollarmath_plugin, renderer=formula)


@lru_cache(maxsize=1024)
def _prose(source: str) -> Markup:
    return Markup(_markdown().render(source))


def _text(lines: str | list[str]) -> str:
    return _COLOUR_CODES.sub("", "".join(lines))


def write_notebook_page(folder: Path, record: Record) -> None:
    """Write a page beside a record's notebook, unless a current one is there. Skip an unreadable notebook."""
    notebook = folder / record["notebook"]
    page = notebook.with_suffix(".html")
    with suppress(OSError, ValueError, LookupError, BadInput):
        is_current = page.exists() and page.stat().st_mtime_ns >= notebook.stat().st_mtime_ns
        if not is_current and notebook.resolve().is_relative_to(folder.resolve()):
            ensure_ours(page)
            context = {"cells": json.loads(notebook.read_bytes())["cells"], "prose": _prose, "text": _text}
            html = TEMPLATES.get_template("notebook.html").render(
                r=record, title=title_of(record), name=notebook.name, **context
            )
            page.write_bytes(html.encode(errors="replace"))
