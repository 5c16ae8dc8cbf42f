"""Libraries under `weft --cuda`."""

import json
from pathlib import Path

import pytest

from tests.helpers import run_python
from tests.interop.test_launcher import launch

SCRIPT = Path(__file__).with_name("for_cuda.py")


def test_trainer_generate_and_lightning_equal_the_cpus_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    on_cpu = run_python(SCRIPT.read_text(), tmp_path, CUDA_VISIBLE_DEVICES="")
    on_weft = launch("--cuda", "--cpu-random", SCRIPT, tmp_path)
    assert not on_weft.returncode, on_weft.stderr
    (expected, _), (found, devices) = (
        json.loads(result.stdout.splitlines()[-1]) for result in (on_cpu, on_weft)
    )
    assert devices == ["cuda"] and found == pytest.approx(expected, rel=1e-5)
