"""Run a user's script or module in this process, as `python` would."""

import runpy
import sys
import traceback
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from npu_kit.errors import BadInput


def check_script(arguments: Sequence[str]) -> None:
    """Raise `BadInput` unless `arguments` is SCRIPT [ARG...] or -m MODULE [ARG...], and that exists."""
    if not arguments or list(arguments) == ["-m"]:
        raise BadInput("Name a script to run, or a module as -m MODULE.")
    if arguments[0] == "-m":
        top = arguments[1].partition(".")[0]
        if not (top.isidentifier() and (Path(top).is_dir() or Path(f"{top}.py").is_file() or find_spec(top))):
            raise BadInput(f"There is no module {arguments[1]!r}. Check its name, and that it is installed.")
    elif arguments[0].startswith("-"):
        raise BadInput(f"Unknown option {arguments[0]}. The script's own options go after its name.")
    elif not (Path(arguments[0]).is_file() or Path(arguments[0], "__main__.py").is_file()):
        raise BadInput(f"There is no script {arguments[0]}. Give its path from the working directory.")


def _run_file(path: Path) -> None:
    """Run a file as `__main__`.

    runpy is not used: it would put the absolute path into sys.argv, and remove the module before exit handlers run.
    """
    path = path / "__main__.py" if path.is_dir() else path
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(path)
    sys.path.insert(0, str(path.resolve().parent))
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))


def run_script(arguments: Sequence[str]) -> int:
    """Run a script or `-m MODULE`, print what `python` would print, and return the exit status that it would give."""
    check_script(arguments)
    is_module = arguments[0] == "-m"
    name, *rest = arguments[is_module:]
    sys.argv = [name, *rest]
    try:
        if is_module:
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            _run_file(Path(name).absolute())
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
