"""`weft script.py`. It changes a process for good, so most tests start one."""

import importlib
import os
import re
import socket
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT
from torch_weft.launcher.command import main

FOR_CUDA = Path(__file__).with_name("scripts") / "for_cuda.py"


def launch(*arguments, before=(), folder=None, **environment):
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *before, "-m", "torch_weft", *map(str, arguments)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": paths, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )


def launch_two_ranks(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    return launch(*arguments, before=torchrun, GLOO_SOCKET_IFNAME="lo")


def write(folder, **sources):
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))


@pytest.mark.parametrize("mode", ["auto", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_script_for_cuda_runs_as_it_is(mode):
    checks = re.findall(r"^def (check_\w+)", FOR_CUDA.read_text(), re.MULTILINE)
    result = launch("--cuda", FOR_CUDA, WEFT_MODE=mode)
    assert result.stdout.splitlines() == [f"{check} passed" for check in checks], result.stderr


def test_plainly_it_runs_a_script_as_python_does_and_only_adds_the_device(tmp_path):
    (tmp_path / "code").mkdir()
    script = """
        import sys, torch, beside
        print(__name__, __file__, sys.argv, sys.modules["__main__"].beside.__name__)
        x = torch.ones(2, device="weft")
        print(x.device, x.sum().item(), x.is_cuda, torch.device("cuda").type)
        sys.exit(3)
    """
    write(tmp_path / "code", script=script, beside="")
    result = launch("--report", "code/script.py", "--cuda", "-m", "--", "x", folder=tmp_path)
    assert result.stdout.splitlines() == [
        f"__main__ {tmp_path}/code/script.py ['code/script.py', '--cuda', '-m', '--', 'x'] beside",
        "weft:0 2.0 False cuda",
    ]
    assert result.returncode == 3 and result.stderr.strip()


def test_a_module_and_its_children_get_the_flags(tmp_path):
    program = """
        import sys, torch
        DEVICE = torch.device("cuda")

        def draw(*_):
            torch.manual_seed(0)
            print(torch.rand(1, device=DEVICE).cuda().item(), flush=True)

        if __name__ == "__main__":
            print(sys.argv[1:], flush=True)
            draw()
            torch.multiprocessing.spawn(draw)
            loader = torch.utils.data.DataLoader([1, 2], 2, num_workers=1, pin_memory=True)
            print([batch.cuda().tolist() for batch in loader])
    """
    (package := tmp_path / "site-packages" / "installed").mkdir(parents=True)
    write(package, program=program, __init__="import torch; assert torch.ones(1).cuda().is_cuda")
    flags = "--cuda", "--cpu-random"
    result = launch(*flags, "-m", "installed.program", "--report", folder=package.parent)
    drawn = str(torch.rand(1, generator=torch.Generator().manual_seed(0)).item())
    assert result.stdout.splitlines() == ["['--report']", drawn, drawn, "[[1, 2]]"], result.stderr


@pytest.mark.slow
def test_under_torchrun_nccl_joins_the_ranks(tmp_path):
    script = """
        import os, torch, torch.distributed as dist
        rank = int(os.environ["LOCAL_RANK"])
        assert rank < torch.cuda.device_count()
        torch.cuda.set_device(rank)
        dist.init_process_group(backend="nccl", device_id=torch.device(f"cuda:{rank}"))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(rank), [rank])
        model(torch.full((1,), 2.0 + rank, device=f"cuda:{rank}")).backward()
        print(f"gradient {model.module.weight.grad.item()}.")
        dist.destroy_process_group()
    """
    write(tmp_path, script=script)
    result = launch_two_ranks("--cuda", tmp_path / "script.py")
    assert result.stdout.count("gradient 2.5.") == 2 and not result.returncode, result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["--cuda", "-m"], "name a script"),
        (["no-such-script.py"], "cannot read no-such-script.py"),
        (["--cpu", "script.py"], "unrecognized arguments: --cpu"),
        (["--build", "script.py"], "takes no program"),
    ],
)
def test_a_bad_command_line_is_explained(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["weft", *arguments])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err


def test_it_is_installed_as_weft_and_not_for_autoload():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    module, _, name = project["scripts"]["weft"].partition(":")
    assert getattr(importlib.import_module(module), name) is main and "entry-points" not in project


def test_a_triton_kernel_is_refused_before_it_reads_an_address(tmp_path):
    (runtime := tmp_path / "triton" / "runtime").mkdir(parents=True)
    write(runtime, jit="class KernelInterface:\n def __getitem__(self, grid): return print")
    script = """
        import torch
        from triton.runtime.jit import KernelInterface
        KernelInterface()[1,](torch.ones(1))
        KernelInterface()[1,](torch.ones(1).cuda())
    """
    write(runtime.parent, __init__="")
    write(tmp_path, script=script)
    result = launch("--cuda", tmp_path / "script.py")
    assert result.stdout == "tensor([1.])\n"
    assert "A Triton kernel cannot run on weft" in result.stderr.splitlines()[-1]
