"""`install()` changes a process for good, so every test starts one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.usefixtures("by_counts")

SCRIPTS = Path(__file__).with_name("scripts")
CHECKS = re.findall(r"^def (check_\w+)", (SCRIPTS / "one_process.py").read_text(), re.MULTILINE)


def run_script(*arguments, **environment):
    command = [sys.executable, "-m", "torch_weft.compat", *map(str, arguments)]
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": paths, **environment}
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)


def test_a_script_for_one_process_runs_as_it_is():
    result = run_script(SCRIPTS / "one_process.py", "--flag", "value", WEFT_MODE="compiled")
    assert result.stdout.splitlines() == [f"{check} passed" for check in CHECKS], result.stderr


@pytest.mark.slow
def test_scripts_in_the_style_of_its_examples_run(tmp_path):
    result = run_script(SCRIPTS / "like_its_examples.py", tmp_path)
    assert result.stdout.endswith("all passed\n"), result.stdout + result.stderr
    assert re.search(r"Training Device=\S+ Epoch=1 Step=0 Loss=[\d.]+ Rate=", result.stdout)


@pytest.mark.parametrize("ranks", ["1", pytest.param("2", marks=pytest.mark.slow)])
def test_its_resnet_amp_and_ddp_examples_run(ranks):
    arguments = ["ddp"] if ranks == "2" else []
    result = run_script(SCRIPTS / "residual_network.py", *arguments, WEFT_VIRTUAL_DEVICES=ranks)
    assert "all passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
def test_its_fsdp_example_runs_on_two_devices(tmp_path):
    result = run_script(
        SCRIPTS / "like_its_examples.py", tmp_path, "fsdp", WEFT_VIRTUAL_DEVICES="2"
    )
    assert "all passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
def test_a_script_for_many_devices_runs_as_it_is():
    result = run_script(SCRIPTS / "many_devices.py", WEFT_VIRTUAL_DEVICES="2", WEFT_PLATFORM="cpu")
    is_gloos = re.compile(r"Gloo|peer ranks|^\d*$").search  # the ranks' greetings interleave
    lines = [line for line in result.stdout.splitlines() if not is_gloos(line)]
    assert lines == ["hello from 0", "(3, 2) (6,) (2, 2) 48.0"], result.stderr
    assert result.returncode == 0, result.stderr


def test_the_names_are_opt_in_and_leave_the_rest_working():
    script = """
        import sys
        import torch, torch_weft.compat
        assert "torch_xla" not in sys.modules
        torch_weft.compat.install()
        torch_weft.compat.install()
        import torch_xla
        step = torch_weft.compile(lambda x: x + torch.ones(1, device="xla"))
        x = torch.zeros(1, device=torch_xla.device())
        for _ in range(6):
            x = step(x)
        print(x.device, x.item(), torch_weft.metrics().replays > 0)
    """
    assert run_python(script).stdout == "weft:0 6.0 True\n"


@pytest.mark.parametrize("arguments", [[], ["no-such-script.py"]])
def test_the_runner_explains_its_use(arguments, monkeypatch, capsys):
    from torch_weft.compat.__main__ import main

    monkeypatch.setattr(sys, "argv", ["compat", *arguments])
    with pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code and "usage:" in capsys.readouterr().err
