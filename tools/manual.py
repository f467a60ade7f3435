"""Run the examples of the README and the guides, and write in their output: `python tools/manual.py [PAGE...]`.

The blocks of a page run from top to bottom, in an empty folder:

- A block whose first line is a comment with a file's name, such as `# my_kernels.py`, becomes that file.
- Any other Python block is executed.
- In a shell block, the `npu-kit` and `pytest` commands run. Each must exit with 0, unless it ends in `# exits with 1`.
- A text block right after one of these holds its output.
- A block right after an HTML comment does not run. The comment says why.
"""

import io
import linecache
import os
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from npu_kit.cli import main

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(
    r"(?<!-->\n)^```(?P<language>python|sh|yaml|ini)\n(?P<code>.*?)^```\n(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
WIDTH = 88  # columns that the manual shows without scrolling


def guides() -> list[Path]:
    """Return the README, and the pages that the manual lists before its part "Reference"."""
    listed = (ROOT / "docs/index.md").read_text().partition(":caption: Reference")[0]
    return [ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in re.findall(r"(?m)^[a-z-]+$", listed))]


def run_examples(text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Run a page's blocks in the working directory. Yield each block with what it printed."""
    names: dict[str, Any] = {"__name__": "__main__"}
    lines: list[str] = []
    for block in BLOCK.finditer(text):
        code, printed = block["code"], io.StringIO()
        with redirect_stdout(printed), redirect_stderr(printed):
            if file := re.match(r"# ([\w/]+\.\w+)\n", code):
                Path(file[1]).write_text(code)
            elif block["language"] == "python":
                compiled = compile("\n" * len(lines) + code, "example.py", "exec")
                lines += code.splitlines(keepends=True)
                linecache.cache["example.py"] = (
                    0,
                    None,
                    lines,
                    "example.py",
                )  # a reproducer copies its kernel's source
                exec(compiled, names)
            elif block["language"] == "sh":
                for line in code.replace("\\\n", " ").splitlines():
                    _run_command(line, printed)
        yield block, _wrapped(printed.getvalue().replace(f"{Path.cwd()}{os.sep}", ""))


def _run_command(line: str, printed: io.StringIO) -> None:
    program, *arguments = shlex.split(line, comments=True) or [""]
    status = 0
    if program == "npu-kit":
        try:
            main(arguments)
        except SystemExit as stop:
            status = int(stop.code or 0)
    elif program == "pytest":
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *arguments],
            env=os.environ | {"COLUMNS": "80"},
            capture_output=True,
            text=True,
        )
        status = done.returncode
        print(done.stdout)
    assert status == line.endswith("# exits with 1"), f"`{line}` exited with {status}:\n{printed.getvalue()}"


def _wrapped(output: str) -> str:
    def wrap(line: str) -> str:
        indent = re.match(" *", line)[0] + "    " * line.startswith(" ")
        return textwrap.fill(line, WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)

    lines = [line for line in output.strip("\n").splitlines() if not re.fullmatch(r"\d+/\d+ done", line)]  # no progress
    return "\n".join(map(wrap, lines)) + "\n"


def refresh(page: Path) -> None:
    """Replace each output on a page by what its example prints today."""
    text = page.read_text()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        outputs = [(block, printed) for block, printed in run_examples(text) if block["output"] is not None]
        os.chdir(ROOT)
        for module in Path(folder).glob("*.py"):
            sys.modules.pop(module.stem, None)
    for block, printed in reversed(outputs):
        text = text[: block.start("output")] + printed + text[block.end("output") :]
    page.write_text(text)


if __name__ == "__main__":
    sys.path.insert(0, "")
    for page in [Path(name).resolve() for name in sys.argv[1:]] or guides():
        refresh(page)
