import json
import os

import pytest

from tests import gpu_check
from tests.helpers import run_python


def test_it_goes_on_after_a_failure_a_crash_and_a_hang(tmp_path, monkeypatch):
    bodies = {
        "fails": "raise SystemExit(1)",
        "crashes": "import os; os.abort()",
        "hangs": "import time; time.sleep(600)",
        "passes": "print('figures')",
    }
    for name, body in bodies.items():
        (tmp_path / f"{name}.py").write_text(body)
    monkeypatch.setattr(gpu_check, "SHARE_OF_CHECKS", 0.02)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    *first, last = ((name, name) for name in bodies)
    assert not gpu_check.run_all(dict(first), dict([last]), 500, tmp_path, environment)
    results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert {result["stage"]: result["status"] for result in results} == {
        "fails": "failed",
        "crashes": "crashed: signal 6",
        "hangs": "out of time",
        "passes": "passed",
    }
    assert (tmp_path / "passes.log").read_text() == "figures\n"


def test_the_operators_load_without_expecttest():
    script = """
        import sys
        sys.modules["expecttest"] = None
        from tests.conformance.database import entries
        print("add" in entries("operators"))
    """
    assert run_python(script).stdout.endswith("True\n")


@pytest.mark.slow
@pytest.mark.parametrize("job", gpu_check.JOBS.split())
def test_its_whole_jobs_run_with_no_library_of_models(job, tmp_path):
    (tmp_path / "transformers.py").write_text("raise ImportError('not on this machine')")
    stages = {job: gpu_check.benchmarks(is_rehearsal=True)[f"job-{job}"]}
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{gpu_check.ROOT / 'src'}"}
    has_passed = gpu_check.run_all({}, stages, 500, tmp_path, environment)
    assert has_passed, (tmp_path / f"{job}.log").read_text()
