"""The signal operators, as machine code, against SciPy."""

import numpy as np
import pytest

import rivloom
from support.texts import assert_close, compiled, saved

scipy = pytest.importorskip("scipy")


def noise(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check(folder, name, x, expected, constants=(), share=1e-5, **attributes):
    expected = expected.astype(np.float32)
    (ours,) = compiled(folder, f"signal.{name}", [x], [expected], constants, **attributes)
    assert_close(ours, expected, share=share)


def parts(spectrum):
    return np.stack([spectrum.real, spectrum.imag], -1)


@pytest.mark.parametrize("target", ["spacemit-k1", "mcu-scalar"])
@pytest.mark.parametrize(
    ("shape", "taps"), [((301,), 64), ((2, 3, 77), 5), ((11,), 61), ((9001,), 37), ((5,), 1)]
)
def test_fir_is_lfilter(tmp_path, shape, taps, target):
    x, b = noise(*shape), noise(taps, seed=2)
    check(tmp_path, "FIR", x, scipy.signal.lfilter(b, 1, x), [b], target=target)


FILTERS = {
    "low pass": scipy.signal.butter(2, 0.2, output="sos"),
    "elliptic band": scipy.signal.ellip(4, 1, 50, [0.1, 0.3], "bandpass", output="sos"),
    "rumble": scipy.signal.butter(2, 40, "highpass", fs=16000, output="sos"),
    "unscaled": np.array([[2, 1, 0, 4, -2, 0]]),
}


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("shape", [(7,), (2, 4099)])
def test_biquads_are_sosfilt(tmp_path, name, shape):
    x, sections = noise(*shape), FILTERS[name].astype(np.float32).astype(float)
    expected = scipy.signal.sosfilt(sections / sections[:, 3:4], x)
    check(tmp_path, "Biquad", x, expected, [sections], share=5e-5)


def test_a_biquads_state_is_scipys(tmp_path):
    x, state, sections = noise(3, 101), noise(3, 4, 2, seed=2), FILTERS["elliptic band"]
    y, last = scipy.signal.sosfilt(sections, x, zi=state.swapaxes(0, 1))
    expected = [y.astype("f4"), last.swapaxes(0, 1).astype("f4")]
    outputs = compiled(tmp_path, "signal.Biquad", [x, state], expected, [sections])
    for ours, theirs in zip(outputs, expected, strict=True):
        assert_close(ours, theirs, share=5e-5)


def test_a_stream_of_chunks_of_any_length_is_filtered_as_one(tmp_path):
    text = """stream (float[n] x, float[2] before) => (float[n] y, float[2] after)
    <float[3] taps = {3, -2, 1}> { y, after = rivloom.signal.FIR(x, taps, before) }"""
    options = {"dims": {"n": rivloom.Range(1, 9000)}, "state": {"after": "before"}}
    program = rivloom.compile(saved(tmp_path, text), **options)
    session, chunks = program.session(), np.split(x := noise(9100), [1, 70, 8500])
    y = np.concatenate([session.run({"x": chunk}).outputs["y"] for chunk in chunks])
    assert_close(y, scipy.signal.lfilter([3, -2, 1], 1, x))
    assert program.verify().ok


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("kind", ["hann", "hamming", "blackman", "rectangular"])
def test_windows_are_scipys(tmp_path, kind, periodic):
    x = noise(2, 37)
    expected = x * scipy.signal.get_window(kind, 37, fftbins=bool(periodic))
    check(tmp_path, "Window", x, expected, kind=kind, periodic=periodic)


def test_frames_stop_at_the_last_whole_one(tmp_path):
    x = noise(2, 41)
    expected = np.lib.stride_tricks.sliding_window_view(x, 7, -1)[:, ::5]
    check(tmp_path, "Frame", x, expected, length=7, step=5)


@pytest.mark.parametrize(
    ("samples", "length"),
    [(1, 1), (37, 37), (480, 512), (105, 105), (202, 202), (99, 70), (8192, 8192)],
)
def test_the_fft_of_a_real_signal_is_scipys(tmp_path, samples, length):
    x = noise(3, samples)
    check(tmp_path, "FFT", x, parts(scipy.fft.rfft(x, length)), length=length)


@pytest.mark.parametrize("inverse", [0, 1])
@pytest.mark.parametrize("length", [5, 360])
def test_the_fft_of_a_complex_signal_is_scipys(tmp_path, length, inverse):
    x = noise(length, 2)
    expected = (scipy.fft.ifft if inverse else scipy.fft.fft)(x @ [1, 1j])
    check(tmp_path, "FFT", x, parts(expected), complex=1, inverse=inverse)


def test_the_fft_takes_about_n_log_n_products(tmp_path):
    text = "m (float[4096] x) => (float[2049, 2] y) { y = rivloom.signal.FFT(x) }"
    assert rivloom.compile(saved(tmp_path, text)).report["macs"] < 12 * 4096 * 12


MEL = {"sample_rate": 8000, "frame_length": 201, "frame_step": 77, "fft_length": 256, "bands": 13}


@pytest.mark.parametrize(
    ("filters", "theirs"),
    [
        ("htk", {}),
        ("slaney", {"norm": "slaney", "mel_scale": "slaney"}),
        ("tensorflow", {"triangularize_in_mel_space": True}),
    ],
)
@pytest.mark.parametrize(("center", "power"), [(0, 1), (1, 2)])
def test_a_mel_spectrogram_is_scipys_stft_through_a_known_bank(
    tmp_path, filters, theirs, center, power
):
    bank = pytest.importorskip("transformers.audio_utils").mel_filter_bank
    x, window = noise(2, 1001), scipy.signal.get_window("hann", 201)
    padded = np.pad(x, [(0, 0), (128, 128)], "reflect") if center else x
    window = np.pad(window, (27, 28)) if center else window
    overlap = len(window) - 77
    *_, frames = scipy.signal.stft(
        padded, 1, window, len(window), overlap, 256, boundary=None, padded=False
    )
    expected = np.abs(frames * window.sum()).swapaxes(1, 2) ** power @ bank(
        129, 13, 50, 3000, 8000, **theirs
    )
    settings = {"low": 50, "high": 3000, "filters": filters, "center": center, "power": power}
    check(tmp_path, "MelSpectrogram", x, expected, **MEL, **settings)


@pytest.mark.parametrize(
    ("norm", "theirs", "factor"), [("ortho", "ortho", 1), ("htk", None, 46**-0.5)]
)
def test_cepstra_are_scipys_dct_of_the_logarithm(tmp_path, norm, theirs, factor):
    mel = noise(3, 23) ** 2
    expected = scipy.fft.dct(np.log(mel + 1e-6), norm=theirs)[:, :7] * factor
    check(tmp_path, "MFCC", mel, expected, coefficients=7, norm=norm)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("Biquad", [noise(9), [1.0, 0, 0, 1, -2.5, 1]], {}, "unstable"),
        ("Biquad", [noise(9), [1.0, 0, 0, 0, 1]], {}, "b0, b1, b2, a0, a1, a2"),
        ("FIR", [noise(9), noise(4), noise(4)], {}, r"history of \[3\]"),
        ("FFT", [noise(9)], {"length": 2 * 4099}, "prime factor"),
        ("FFT", [noise(9)], {"inverse": 1}, "complex"),
        ("MelSpectrogram", [noise(99)], MEL, "cannot be cut"),
        ("MelSpectrogram", [noise(999)], MEL | {"high": 4001}, "half the sample rate"),
        ("MFCC", [noise(9)], {"coefficients": 10}, "bands"),
    ],
)
def test_mistakes_are_named(name, inputs, attributes, message):
    with pytest.raises(rivloom.Error, match=message):
        getattr(rivloom.signal, name)(*inputs, **attributes)
