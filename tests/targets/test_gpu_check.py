import json
import os

from tests import gpu_check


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
