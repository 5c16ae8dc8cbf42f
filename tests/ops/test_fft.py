import pytest
import torch

from tests.ops.gradients import assert_cases_match_cpu
from torch_weft.dispatch import inference


@pytest.mark.parametrize("probe_limit", [inference.MAX_PROBE_ELEMENTS, 0])
def test_any_dimensions_give_the_values_and_strides_of_the_cpu(compiled, monkeypatch, probe_limit):
    monkeypatch.setattr(inference, "MAX_PROBE_ELEMENTS", probe_limit)
    real = torch.randn(2, 3, 4, 3, 5, dtype=torch.float64)
    z = torch.randn(2, 3, 4, 3, 5, dtype=torch.complex128)
    cases = [
        (torch.fft.fftn, z),
        (lambda x: torch.fft.ifftn(x.transpose(0, 3), dim=(3, 1), norm="ortho"), z),
        (lambda x: torch.fft.fft(x, dim=1), real),
        (lambda x: torch.fft.rfftn(x, dim=(4, 0, 3, 1), norm="forward"), real),
        (torch.fft.irfftn, z),
        (lambda x: torch.fft.irfft2(x, s=(3, 7), dim=(3, 1)), z),
        (lambda x: torch.fft.hfft(x, n=1, dim=2), z),
    ]
    assert_cases_match_cpu(cases, strides=True)


def test_istft_undoes_stft(compiled):
    def round_trip(signal, window):
        spectrum = torch.stft(signal, 16, window=window, return_complex=True)
        return spectrum, torch.istft(spectrum, 16, window=window, length=50)

    window = torch.hann_window(16, dtype=torch.float64)
    assert_cases_match_cpu([(round_trip, torch.randn(2, 50, dtype=torch.float64), window)])
