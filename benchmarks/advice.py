"""Times each slow program before and after following `explain()`'s first advice.

Each run has a process of its own and an empty cache, and its time includes all compiling.
A mended program is then timed again, once its compiles have ended.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks.tables import print_row, print_table

STEPS = {
    "reads": 20_000,
    "shapes": 6_000,
    "fallback": 20_000,
    "uncaptured": 3_500,
    "tiny": 10_000,
    "copies": 10_000,
    "no_front": 500,
}


def _measure_here(name: str, is_mended: bool) -> dict[str, Any]:
    import torch

    import torch_weft
    from benchmarks import slow_programs

    def run() -> dict[str, Any]:
        torch.manual_seed(0)
        start = time.perf_counter()
        result = getattr(slow_programs, name)(STEPS[name], is_mended)
        return {"seconds": time.perf_counter() - start, "result": result}

    first = run()
    if not is_mended:
        return first | {"lost": torch_weft.explain().findings[0].seconds}
    torch_weft.wait_for_compiles()
    return first | {"hot": run()["seconds"]}


def _measure(name: str, form: str) -> dict[str, Any]:
    has_front = (name, form) != ("no_front", "slow")
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"WEFT_CACHE_DIR": cache, "WEFT_NATIVE": str(has_front)}
        command = [sys.executable, "-W", "ignore", "-m", "benchmarks.advice", name, form]
        return json.loads(subprocess.check_output(command, env=settings))


def main() -> None:
    header = ["Program", "Before, s", "Said to be lost, s", "After, s", "Once compiled, s"]
    print_table("Following the first advice", header)
    for name in STEPS:
        slow, mended = _measure(name, "slow"), _measure(name, "mended")
        if not math.isclose(slow["result"], mended["result"], rel_tol=1e-3):
            sys.exit(f"{name} gave {slow['result']}, but {mended['result']} once mended")
        before = slow["seconds"]
        after = (f"{mended[key]:.1f} ({before / mended[key]:.1f}x)" for key in ("seconds", "hot"))
        print_row([f"`{name}`", f"{before:.1f}", f"{slow['lost']:.1f}", *after])


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(_measure_here(sys.argv[1], sys.argv[2] == "mended")))
    else:
        main()
