"""Stands for the script in a spawned process, which must install the names before it imports it.

`multiprocessing` rebuilds the main module from the name in its spec, and that name is this one.
"""

import os
import runpy

from torch_weft.compat import install

SCRIPT_VARIABLE = "TORCH_WEFT_COMPAT_SCRIPT"

if __name__ == "__mp_main__":
    install()
    globals().update(runpy.run_path(os.environ[SCRIPT_VARIABLE], run_name="__mp_main__"))
