"""Everything worth knowing from a GPU, within nine minutes, with no download.

The checks of results run side by side, and then the benchmarks one at a time. Each stage has its
own process and log, so a crash costs only itself. A line goes to results.jsonl as each one ends.
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECONDS = 525
SHARE_OF_CHECKS = 0.4
LEAST_FOR_A_STAGE = 5
WORKLOADS = "gpt llama-bfloat16 cnn bert resnet llama-training mlp rnn sim"  # until time is up
JOBS = "words digits"  # they need no download
DEVICE_TESTS = {
    "cases": "core/test_cases.py",
    "memory": "core/test_ownership.py core/test_faults.py",
    "attention": "ops/test_attention.py",
    "indexing": "ops/test_index_errors.py ops/test_random.py",
    "products": "ops/test_matmul.py compiler/test_programs.py",
}


def checks(is_rehearsal):
    """A rehearsal has two cores to a GPU machine's dozen, so it takes less of everything."""
    scale = 1 if is_rehearsal else 10
    stages = {
        "fuzz": f"tests.fuzz --programs {100 * scale}",
        "chains": f"tests.chains --chains {20 * scale} --no-shrink",
        "operators": f"tests.gpu_check --operators {4 * scale}",
    }
    for name, files in DEVICE_TESTS.items():
        paths = " ".join(f"tests/{file}" for file in files.split())
        if name == "cases" or not is_rehearsal:
            stages[name] = f"pytest -q --tb=short -p no:cacheprovider {paths}"
    return stages


def benchmarks(is_rehearsal):
    """The whole jobs come first, since they are what a user would try."""
    job = "benchmarks --sections jobs --engines weft"
    job += " --parts 1" if is_rehearsal else " --gpu"
    command = "benchmarks --sections hot --rounds 1 --engines inductor weft weft-compile"
    command += "" if is_rehearsal else " --gpu"
    names = ["sim"] if is_rehearsal else WORKLOADS.split()
    stages = {f"job-{name}": f"{job} --only {name}" for name in JOBS.split()}
    return stages | {f"benchmark-{name}": f"{command} --workloads {name}" for name in names}


def check_operators(count):
    """Evenly spaced entries, through XLA and cold."""
    from tests.conformance import known
    from tests.conformance.database import entries
    from tests.conformance.workers import run_jobs

    names = list(entries("operators"))
    spaced = names[:: len(names) // count]
    jobs = [(suite, name, 2) for name in spaced for suite in ("float32", "bfloat16", "auto")]
    surprises = 0
    for result in run_jobs(jobs, max(1, os.cpu_count() // 4)):
        surprise = known.surprise(result)
        surprises += surprise is not None
        print(surprise or f"{result.suite} {result.entry} {result.status}", flush=True)
    return int(surprises > 0)


def run_stage(name, command, deadline, folder, environment):
    begun, log = time.monotonic(), folder / f"{name}.log"
    status = "not run: no time was left"
    if deadline - begun > LEAST_FOR_A_STAGE:
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", *command.split()],
                cwd=ROOT,
                env=environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that its children can be ended with it
            )
        try:
            code = process.wait(deadline - begun)
            status = "passed" if code == 0 else "failed" if code > 0 else f"crashed: signal {-code}"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    result = {"stage": name, "status": status, "seconds": round(time.monotonic() - begun)}
    with (folder / "results.jsonl").open("a") as file:
        print(json.dumps(result), file=file)
    print(f"{name}: {status}, {result['seconds']} s", flush=True)
    return status == "passed"


def run_all(side_by_side, in_turn, seconds, folder, environment):
    begun = time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.jsonl").write_text("")

    def run(share):
        return lambda stage: run_stage(*stage, begun + share * seconds, folder, environment)

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(run(SHARE_OF_CHECKS), side_by_side.items()))
    return all([*passed, *map(run(1), in_turn.items())])


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a part of it, on the CPU")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--operators", type=int, metavar="N", help="only that stage, on N entries")
    arguments = parser.parse_args()
    if arguments.operators:
        return check_operators(arguments.operators)
    stages = checks(arguments.rehearse), benchmarks(arguments.rehearse)
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {
            "WEFT_PLATFORM": "cpu" if arguments.rehearse else "cuda",
            "WEFT_CACHE_DIR": cache,
            "PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{os.environ.get('PYTHONPATH', '')}",
        }
        has_passed = run_all(*stages, SECONDS, arguments.output, environment)
    print(f"The logs are in {arguments.output}.")
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
