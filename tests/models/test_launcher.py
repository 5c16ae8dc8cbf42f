"""Libraries under `weft --cuda`."""

import json
import re
from pathlib import Path

import pytest

from tests.helpers import run_python
from tests.interop.test_launcher import launch, launch_two_ranks, write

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


@pytest.mark.parametrize("flags", [[], ["--cuda"]], ids=["plainly", "as cuda"])
def test_under_torchrun_the_trainers_ranks_share_each_batch(flags, tmp_path):
    script = """
        import os, sys, torch, transformers
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
        rows = [{"input_ids": x, "labels": x} for x in torch.randint(50, (8, 8))]
        arguments = transformers.TrainingArguments(
            sys.argv[1], max_steps=3, save_steps=2, optim="sgd", learning_rate=0.5, report_to=[],
            per_device_train_batch_size=8 // int(os.environ.get("WORLD_SIZE", 1)),
            use_cpu="RANK" not in os.environ,
        )
        model = transformers.LlamaForCausalLM(config)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        print(f"<{trainer.evaluate()['eval_loss']} {model.device!r} {arguments.world_size}>")
    """
    write(tmp_path, script=script)
    alone = run_python(script, tmp_path / "alone").stdout
    result = launch_two_ranks(*flags, tmp_path / "script.py", tmp_path / "ranks")
    losses = re.findall(r"<([\d.]+) device\(type='weft', index=0\) 2>", result.stdout)
    expected = float(re.search(r"<([\d.]+) ", alone)[1])
    assert list(map(float, losses)) == pytest.approx([expected] * 2, rel=1e-5), result.stderr
