"""Audio samples to a keyword, in one binary for a microcontroller.

    python examples/keyword/listen.py kws_ref_model.tflite RECORDING.wav... [-o DIR]

The model is MLPerf Tiny's (github.com/mlcommons/tiny, Apache-2.0), in int8. A recording is mono, of
16 bits at 16 kHz, and its first second is heard. Verifying takes the `tflite` extra.
"""

import argparse
import wave
from pathlib import Path

import numpy as np

import rivloom

HERE = Path(__file__).parent
RATE = 16_000
WORDS = "down", "go", "left", "no", "off", "on", "right", "stop", "up", "yes", "silence", "unknown"


def samples_of(recording: Path) -> np.ndarray:
    with wave.open(str(recording)) as file:
        if file.getparams()[:3] != (1, 2, RATE):
            raise SystemExit(f"{recording} is not mono, of 16 bits at 16 kHz.")
        return np.frombuffer(file.readframes(RATE).ljust(2 * RATE, b"\0"), "<i2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("recordings", type=Path, nargs="+")
    parser.add_argument("-t", "--target", default="mcu-vector")
    parser.add_argument("-o", "--output", type=Path, help="also write the output folder")
    arguments = parser.parse_args()

    models = {
        "audio": HERE / "features.onnxtxt",
        "net": arguments.model,
        "top": HERE / "word.onnxtxt",
    }
    program = rivloom.compile(models, arguments.target, fuse=True, max_ram="256KiB")
    for recording in arguments.recordings:
        check = program.verify({"audio.samples": samples_of(recording)})
        (word,) = check.result.outputs["top.word"]
        print(f"{recording.name}: {WORDS[word]} in {check.result.cycles:,} simulated cycles")
        if not check.ok:
            raise SystemExit("The program departs from its models.")
    if arguments.output:
        program.save(arguments.output, result=check.result)


if __name__ == "__main__":
    main()
