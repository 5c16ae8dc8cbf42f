"""Sound that needs no download: hummed syllables over a little noise."""

import numpy as np

RATE = 16_000
_SYLLABLE = RATE // 5


def _syllable(draw: np.random.Generator) -> np.ndarray:
    """The harmonics of one pitch, louder near two formants."""
    harmonics = draw.uniform(90, 220) * np.arange(1, 17)[:, None]
    formants = draw.uniform([300, 900], [800, 2400])
    gains = np.exp(-(((harmonics - formants) / 150) ** 2)).sum(1, keepdims=True)
    waves = np.sin(2 * np.pi * harmonics * np.arange(_SYLLABLE) / RATE)
    return 0.1 * (gains * waves).sum(0) * np.hanning(_SYLLABLE)


def clips(count: int) -> list[np.ndarray]:
    """Of 15 to 30 seconds each, and the same in every run."""
    draw = np.random.default_rng(0)
    lengths = draw.integers(15 * RATE // _SYLLABLE, 30 * RATE // _SYLLABLE, count)
    voices = (np.concatenate([_syllable(draw) for _ in range(length)]) for length in lengths)
    return [(x + draw.normal(0, 0.003, len(x))).astype(np.float32) for x in voices]
