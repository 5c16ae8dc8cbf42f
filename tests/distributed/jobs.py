"""Starts a script of this directory as several ranks, on loopback, and collects its verdicts."""

import json
import os
import socket
import subprocess
import sys
import traceback
from pathlib import Path

from tests.helpers import ROOT

TIMEOUT = 900
_QUICK_COMPILES = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}  # the programs are tiny


def environment(**extra):
    paths = f"{ROOT / 'src'}{os.pathsep}{ROOT}"
    return {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", **_QUICK_COMPILES, **extra}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(ranks, module, *arguments, flags=(), **variables):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", *flags]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return run([*command, "-m", module, *arguments], GLOO_SOCKET_IFNAME=loopback, **variables)


def run(command, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), env=environment(**variables), **pipes) as job:
        try:
            output = job.communicate(timeout=TIMEOUT)[0]
        finally:
            job.terminate()  # torchrun passes this on to its workers
    return subprocess.CompletedProcess(command, job.returncode, output)


def run_checks(namespace, directory, *chosen):
    """In a rank: call the script's `check_` functions, and write down how each went."""
    verdicts = {}
    for name in check_names(namespace):
        if not chosen or name in chosen:
            try:
                namespace[f"check_{name}"]()
                verdicts[name] = "passed"
            except Exception:
                verdicts[name] = traceback.format_exc()
            Path(directory, f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(verdicts))


def check_names(namespace):
    return [name.removeprefix("check_") for name in namespace if name.startswith("check_")]


def assert_passed(job, directory, ranks, names):
    """A job is costly, so one test runs many checks, and reports all that failed."""
    failures = []
    for rank in range(ranks):
        path = Path(directory, f"{rank}.json")
        verdicts = json.loads(path.read_text()) if path.exists() else {}
        found = {name: verdicts.get(name, "did not run") for name in names}
        failures += [f"rank {rank}, {name}: {v}" for name, v in found.items() if v != "passed"]
    assert not failures and job.returncode == 0, "\n".join([*failures, job.stdout[-4000:]])
