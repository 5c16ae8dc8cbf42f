"""Every causal and sequence-to-sequence family gives the CPU's tokens, and nine in ten replay."""

import re

import pytest

import torch_weft
from tests.families import FAMILIES, assert_decodes_like_the_cpu, tiny_model
from tests.helpers import ROOT

_TABLE = (ROOT / "docs/generating.md").read_text().partition("| Families |")[2]
LISTED = set(re.findall(r"`([\w-]+)`", "".join(re.findall(r"^\|(.*?)\|", _TABLE, re.MULTILINE))))
# No tiny one decodes on the CPU: its defaults are incomplete, or it needs inputs of its own kind.
_UNBUILT = """
    blt gemma3n gemma4_assistant gemma4_unified_assistant musicgen musicgen_melody prophetnet
    cohere_asr_v2 dia fun_asr_nano kyutai_speech_to_text pop2piano vibevoice voxtral_realtime
"""
BUILT = [family for family in FAMILIES if family.partition(":")[0] not in _UNBUILT.split()]


def is_listed(family):
    return family.partition(":")[0] in LISTED


@pytest.mark.usefixtures("by_counts")
@pytest.mark.parametrize("family", BUILT)
def test_a_family_gives_the_cpus_tokens_and_replays_unless_the_manual_lists_it(family):
    replays = assert_decodes_like_the_cpu(tiny_model(family))
    metrics = torch_weft.metrics()
    if is_listed(family):
        assert replays <= 5 and metrics.uncaptured
    else:
        assert replays >= 11 and metrics.captures <= 4, dict(metrics.uncaptured)


def test_nine_in_ten_replay():
    assert {family.partition(":")[0] for family in BUILT} >= LISTED
    assert sum(map(is_listed, BUILT)) <= len(BUILT) / 10
