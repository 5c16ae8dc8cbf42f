"""The fine-tuning and image examples, small and offline."""

import re
import runpy

import pytest

import torch_weft
from tests.helpers import ROOT


def run_example(name, *arguments):
    with torch_weft.configure(strict=True):
        runpy.run_path(str(ROOT / "examples" / name))["main"](list(map(str, arguments)))


def losses_in(printed):
    return [float(loss) for loss in re.findall(r"loss (\S+)", printed)]


def test_classify_images(capsys):
    run_example("classify_images.py", "--epochs", 3, "--images", 512)
    assert float(capsys.readouterr().out.split()[-1]) > 0.8


def test_finetuning_refuses_bad_text(capsys, tmp_path):
    (tmp_path / "text").write_text("words", "utf-16")
    with pytest.raises(SystemExit):
        run_example("finetune_language_model.py", "--text", tmp_path / "text")
    assert "as UTF-8 text" in capsys.readouterr().err


@pytest.fixture
def small_bert(tmp_path):
    import transformers as hf

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "is", "a", '"', "."]
    hf.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = hf.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes, **dropout)
    hf.BertModel(config).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "count", "figure"),
    [
        pytest.param("embedding_service.py", "--queries", "checksum", marks=pytest.mark.slow),
        ("finetune_classifier.py", "--steps", "loss"),
    ],
)
def test_the_guides_examples_replay_and_agree_with_the_cpu(name, count, figure, small_bert, capsys):
    for device in ("cpu", "weft"):
        run_example(name, "--model", small_bert, count, 8, "--device", device)
    on_cpu, on_weft = map(float, re.findall(rf"{figure} (\S+)", capsys.readouterr().out))
    assert on_weft == pytest.approx(on_cpu, abs=2e-3)
    assert torch_weft.metrics().replays >= 5 and not torch_weft.metrics().uncaptured


def test_finetune_language_model(capsys, tmp_path):
    import transformers as hf

    letters = "abcdefghijklmnopqrstuvwxyzT,.Ġ"
    hf.GPT2Tokenizer({c: i for i, c in enumerate(letters)}, []).save_pretrained(tmp_path)
    config = hf.GPT2Config(
        vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=30, eos_token_id=30
    )
    hf.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    run_example(
        "finetune_language_model.py",
        *("--model", tmp_path, "--output", tmp_path / "tuned", "--steps", 4),
        *("--learning-rate", 0.02, "--bf16", "--checkpointing"),
    )
    first, last = losses_in(capsys.readouterr().out)
    assert last < first and (tmp_path / "tuned" / "model.safetensors").exists()
