"""`python -m torch_bridge.fla COMMAND...` runs a command, and all that it starts, on q7x2."""

import os
import sys
from pathlib import Path

STARTUP = Path(__file__).with_name("_startup")
_USAGE = """usage: python -m torch_bridge.fla COMMAND [ARGUMENT...]
Runs the command. Each of its Python processes calls torch_bridge.fla.install() when it imports FLA.
With --path, prints the folder that does so if it is first on PYTHONPATH."""


def main(command: list[str]) -> None:
    if command in (["--path"], ["--help"], ["-h"]):
        print(STARTUP if command == ["--path"] else _USAGE)
        return
    if not command:
        sys.exit(_USAGE)
    path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    try:
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": path})
    except OSError as error:
        hint = " For a script, put python before it." if command[0].endswith(".py") else ""
        sys.exit(f"cannot run {command[0]}: {error.strerror}.{hint}")


if __name__ == "__main__":
    main(sys.argv[1:])
