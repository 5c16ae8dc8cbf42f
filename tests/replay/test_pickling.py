"""Compiled models can be saved and copied, and those that version 0.1.0 saved still open."""

import copy
import io
from pathlib import Path

import pytest
import torch

import torch_weft

# [compile(linear), linear with a compiled forward], where linear is 2 * x + 3 * y + 1.
SAVED = Path(__file__).with_name("compiled-models-0.1.0.pt")


def assert_replays(model, bias=1):
    torch_weft.reset_metrics()
    with torch.no_grad():
        results = [model(torch.tensor([n, 1.0]).to("weft")).item() for n in range(5)]
    assert results == [2 * n + 3 + bias for n in range(5)]
    assert torch_weft.metrics().replays == 2


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("index", [0, 1], ids=["module", "forward"])
def test_a_saved_model_opens_and_can_be_saved_after_it_has_run(index):
    model = torch.load(SAVED, weights_only=False)[index]
    assert_replays(model)
    for duplicate in (through_a_file(model), copy.deepcopy(model)):
        duplicate.bias.detach().fill_(5)
        assert_replays(duplicate, bias=5)
    assert model.bias.item() == 1


def test_compile_is_allowed_under_the_name_that_files_have_for_it():
    torch.save(torch_weft.compile(torch.nn.ReLU()), file := io.BytesIO())
    assert b"torch_weft.capture.compiled\ncompile" in file.getvalue()
    with torch.serialization.safe_globals([torch_weft.compile, torch.nn.ReLU, set]):
        assert isinstance(torch.load(io.BytesIO(file.getvalue())), torch.nn.ReLU)
