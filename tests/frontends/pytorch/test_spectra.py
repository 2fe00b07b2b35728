"""Fourier transforms and complex tensors, against PyTorch."""

import numpy as np
import pytest

import clmlc
from clmlc.frontends import import_model
from clmlc.testing import assert_close
from tests.support.pytorch import Call, check, functional, torch
from tests.support.sweeps import covering, one_in

fft = torch.fft
pytestmark = pytest.mark.filterwarnings(
    "ignore:A window was not provided", "ignore:stft with return_complex=False"
)


def in_reals(function):
    """`function` also gets its first two inputs as one complex tensor, and may give such."""

    def compute(x, y):
        results = function(x, y, torch.complex(x, y))
        return [torch.view_as_real(z.resolve_conj()) if z.is_complex() else z + 0 for z in results]

    return compute


def check_complex(function, *shape):
    check(in_reals(function), torch.randn(shape), torch.randn(shape))


def test_stft_with_its_options():
    def compute(x, y, z):
        def stft(signal, *sizes, **options):
            return torch.stft(signal, *sizes, return_complex=True, **options)

        window = torch.hamming_window(11)
        return (
            stft(x, 16, 4, window=torch.hann_window(16)).abs()[..., :-1] ** 2,
            torch.stft(x[0], 16, return_complex=False),
            stft(x, 15, 3, 11, window, normalized=True, onesided=False),
            *(stft(x, 16, 5, 11, pad_mode=mode) for mode in ("constant", "replicate", "circular")),
            stft(z, 12, 13, window=y[0, :12], center=False),
        )

    check_complex(compute, 2, 53)


@pytest.mark.parametrize("length", [20, 1030])
def test_the_phase_of_the_highest_frequency_is_never_minus_pi(length):
    check(lambda x: fft.rfft(x)[:, :: length // 2].angle(), torch.randn(23, length))


@pytest.mark.filterwarnings("ignore:The length of signal is shorter")
def test_istft():
    def compute(x, y, z):
        window = torch.hamming_window(11)
        return (
            torch.istft(z[:, :9] * x[:, :9].sigmoid(), 16, 4, window=torch.hann_window(16)),
            torch.istft(z[0, :9], 16, 3, 11, window, normalized=True, length=13),
            torch.istft(z, 16, 5, center=False, length=60),
            torch.istft(z, 16, 16, return_complex=True),
        )

    check_complex(compute, 2, 16, 7)


def test_istft_refuses_windows_with_gaps():
    def compute(x, y, z):
        return [torch.istft(z, 16, 4, window=torch.hann_window(16), center=False)]

    with pytest.raises(clmlc.ModelError, match="leave a sample uncovered"):
        import_model(Call(in_reals(compute)), example_inputs=[torch.ones(9, 5)] * 2)


@one_in(3, "n, norm", [(None, None), (6, "ortho"), (17, "forward")])
def test_transforms_along_one_axis(n, norm):
    def compute(x, y, z):
        of_reals = [f(x, n, 0, norm) for f in (fft.rfft, fft.fft, fft.ihfft)]
        return of_reals + [f(z, n, -1, norm) for f in (fft.irfft, fft.fft, fft.ifft, fft.hfft)]

    check_complex(compute, 9, 7)


def test_transforms_along_several_axes():
    def compute(x, y, z):
        return (
            *(fft.rfft2(x), fft.fftshift(fft.fft2(x)), fft.ifft2(z, norm="ortho"), fft.irfft2(z)),
            *(fft.rfftn(x, dim=(2, 0)), fft.irfftn(z, (5, 3), (2, 1))),
        )

    check_complex(compute, 2, 6, 7)


@pytest.mark.slow
def test_long_transforms_need_no_large_tables():
    def compute(x, y, z):
        return fft.rfft(x), fft.irfft(z[:, :900], 2050), fft.irfft(z, 1125), fft.ifft(z, 17000)

    x, y = torch.randn(2, 2, 16000)
    function = import_model(Call(in_reals(compute)), example_inputs=(x, y))
    assert max(node.type.size for node in function.nodes() if node.is_constant) < 100_000
    check(in_reals(compute), x, y)


def test_arithmetic():
    def compute(x, y, z):
        w, zero = z.flip(0), z * (x > 0)
        return (
            *(z * w.conj(), z / w, x / z, z / x, 1 / z, x - z, 1j * x, z.add(w, alpha=2), -z),
            *(z.exp(), z.log(), z.sqrt(), z**3, zero**0.3, z**w, zero.sgn(), (z * 1e25).abs()),
            *(z.real, z.conj().imag, z.angle(), x.angle(), torch.polar(x.abs(), y), z != zero),
            *(z.sum(0), z.mean(), z.norm(dim=1), z @ w.mH, functional.linear(z, w, z[:, 0])),
        )

    check_complex(compute, 3, 5)


def test_moving_and_writing():
    def compute(x, y, z):
        written = torch.zeros(3, 5, dtype=torch.cfloat)
        written[1:, ::2] = z[:2, :3]
        written[x > 0] *= 2j
        written[y > 1] = 3
        written.imag += 1
        return (
            *(written, z.t()[1::2], torch.cat([z, x]), torch.where(x > 0, 1j, z), z.roll(2, 1)),
            *(z[:, [4, 0]], functional.pad(z, (1, 2), value=2), *z.split(3, 1), x.to(z.dtype)),
            torch.cond(x.sum() > 0, torch.neg, torch.exp, (z,)),
        )

    check_complex(compute, 3, 5)


class Rotary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(9, 3), torch.randn(9, 3)))
        self.mixing = torch.nn.Parameter(torch.randn(3, 3, dtype=torch.cfloat))

    def forward(self, x):
        pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
        turned = pairs * self.turns[: x.shape[1], None] * 1j
        mixed = torch.einsum("bthi,io->btho", turned, torch.linalg.pinv(self.mixing))
        return torch.view_as_real(mixed).flatten(3), turned.conj().imag


def test_complex_weights_in_a_module_a_program_and_a_file(tmp_path):
    model, x, path = Rotary(), torch.randn(2, 5, 3, 6), tmp_path / "m.pt2"
    torch.export.save(program := torch.export.export(model, (x,)), path)
    for source, options in ((model, {"example_inputs": x}), (program, {}), (path, {})):
        outputs = clmlc.compile(source, **options)(x)
        for actual, wanted in zip(outputs, model(x), strict=True):
            assert_close(actual, wanted.numpy(force=True), 1e-5)
    assert clmlc.verify(path).ok


def log_mel(audio):
    """Whisper's front end, with evenly spaced filters."""
    filters = (1 - (torch.arange(201) / 5 - torch.arange(1, 40)[:, None]).abs()).clamp(min=0) / 50
    spectra = torch.stft(audio, 400, 160, window=torch.hann_window(400), return_complex=True)
    logs = (filters @ spectra[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
    return (torch.maximum(logs, logs.max() - 8) + 4) / 4


def log_spectrum(audio):
    window = torch.hann_window(2048)
    spectra = torch.stft(audio, 2048, 512, window=window, center=False, return_complex=True)
    return (spectra.abs() + 1e-9).log()


@covering(
    ("function", [log_mel, log_spectrum]), ("precision", ["float32", "float16_acc32", "float16"])
)
def test_logarithms_of_quiet_loud_and_tonal_spectra(function, precision):
    noise = torch.randn(4000)
    module = clmlc.compile(Call(function), example_inputs=noise, precision=precision)
    for audio in (noise * 1e-5, noise * 8000, torch.arange(4000).mul(0.17).sin() + noise / 20):
        np.testing.assert_allclose(module(audio), function(audio), atol=2e-3)


def test_a_saved_spectrogram_of_any_length(tmp_path):
    dynamic, path = [({0: torch.export.Dim.AUTO},)], tmp_path / "m.pt2"
    program = torch.export.export(Call(log_mel), (torch.randn(2000),), dynamic_shapes=dynamic)
    torch.export.save(program, path)
    assert clmlc.verify(path, shapes={"xs_0": (3001,)}).ok


@pytest.mark.parametrize(
    ("function", "dtype", "problem"),
    [
        (fft.rfft, torch.float32, "Output: .* cannot be complex"),
        (torch.abs, torch.cfloat, "Input: .* cannot be complex"),
        (lambda x: fft.rfft(x).var().abs(), torch.float32, "var: .* on complex tensors"),
    ],
)
def test_refusals(function, dtype, problem):
    with pytest.raises(clmlc.ModelError, match=problem):
        import_model(Call(function), example_inputs=torch.ones(4, dtype=dtype))
