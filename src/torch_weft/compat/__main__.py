"""`python -m torch_weft.compat script.py [arguments]` runs a torch_xla script as it is."""

import importlib.util
import os
import sys
import types
from pathlib import Path

from torch_weft.compat import install, respawn

_USAGE = "usage: python -m torch_weft.compat script.py [arguments]"


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        print(_USAGE)
        sys.exit(0 if sys.argv[1:] else 2)
    path = Path(sys.argv[1]).absolute()
    try:
        source = path.read_bytes()
    except OSError as error:
        sys.exit(f"cannot read {sys.argv[1]}: {error.strerror}\n{_USAGE}")
    del sys.argv[0]
    sys.path[0] = str(path.resolve().parent)
    install()

    script = types.ModuleType("__main__")
    script.__file__ = os.environ[respawn.SCRIPT_VARIABLE] = str(path)
    script.__spec__ = importlib.util.find_spec(respawn.__name__)
    sys.modules["__main__"] = script
    exec(compile(source, str(path), "exec"), vars(script))


if __name__ == "__main__":
    main()
