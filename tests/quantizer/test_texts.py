"""Text as calibration data, and what is refused before a model is fetched."""

import onnx
import pytest

import rivloom
from rivloom.options import Bindings, Range
from rivloom.quantizer.options import Options
from rivloom.quantizer.ports import ports_of
from rivloom.quantizer.preparation import prepare
from rivloom.quantizer.samples import read_samples
from support import float_models as fm
from support.text_models import WORDS, bert, save_tokenizer

TEXT = "What causes tides\tthe moon\nblue\n"
CLS, SEP, PAD = 1, 2, 3
PAIR, SINGLE = [CLS, 4, 5, 6, SEP, 7, 8, SEP], [CLS, 9, SEP]


@pytest.fixture
def read(tmp_path):
    """Gives the samples that a file holds for a model that has its tokenizer beside it."""
    save_tokenizer(tmp_path)

    def read(content=TEXT, proto=None, notify=lambda notice: None, **bindings):
        path, model = tmp_path / "a.txt", str(tmp_path / "m.onnx")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        ports = ports_of(prepare(proto or bert()), Bindings(**bindings))
        spool = read_samples(path, "calibration", ports, Options(), notify, model)
        return [{name: x.tolist() for name, x in sample.arrays.items()} for sample in spool]

    return read


def ids(samples):
    return [row for sample in samples for row in sample["input_ids"]]


def test_a_tab_makes_a_pair_and_padding_is_masked(read):
    pair, single = read(dims={"sequence_length": 9})
    assert pair == {
        "input_ids": [[*PAIR, PAD]],
        "attention_mask": [[1] * 8 + [0]],
        "token_type_ids": [[0, 0, 0, 0, 0, 1, 1, 1, 0]],
    }
    assert single["input_ids"] == [SINGLE + [PAD] * 6]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\n \r\nWhat causes\u2028tides \t the moon\r\n\t\n\nblue\t",
    ],
    ids=["mark", "wide", "returns", "blanks"],
)
def test_a_file_gives_the_same_samples_however_it_was_saved(read, content):
    assert ids(read(content)) == [PAIR, SINGLE]


@pytest.mark.parametrize(
    "bindings", [{"dims": {"attention_mask:1": 7}}, {"shapes": {"token_type_ids": (1, 7)}}]
)
def test_the_longer_text_of_a_pair_is_cut_to_a_length_given_in_any_way(read, bindings):
    notices = []
    samples = read(notify=notices.append, **bindings)
    assert ids(samples) == [[CLS, 4, 5, SEP, 7, 8, SEP], SINGLE + [PAD] * 4]
    assert "1 of 2 lines had more than 7 tokens" in notices[0]


def test_a_range_pads_only_to_its_bottom_and_a_batch_to_its_longest(read):
    assert ids(read(dims={"sequence_length": Range(4, 20)})) == [PAIR, [*SINGLE, PAD]]
    (batch,) = read(proto=bert((2, "length")))
    assert batch["input_ids"] == [PAIR, SINGLE + [PAD] * 5]


def test_the_tokenizers_own_limit_and_sides_hold(read, tmp_path):
    save_tokenizer(tmp_path, model_max_length=4, padding_side="left", truncation_side="left")
    samples = read("what causes tides\nblue", bert((2, "length")))
    assert ids(samples) == [[CLS, 5, 6, SEP], [PAD, *SINGLE]]


def test_a_bare_vocabulary_is_read_by_transformers(read, tmp_path):
    pytest.importorskip("transformers", reason="needs the hf extra: `make extras`")
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join([*WORDS, "[MASK]"]))
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert ids(read()) == [PAIR, SINGLE]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"content": "blue\n\n1\tthe\tmoon"}, r"a\.txt, line 3 has 3 columns"),
        ({"content": "blue\ncafé".encode("latin-1")}, r"a\.txt, line 2: this is not UTF-8"),
        ({"content": "blue".encode("utf-16-le")}, r"a\.txt is not UTF-8"),
        ({"content": "sentence\tlabel\nthe moon\t1"}, r"a\.txt, line 2 has a number for a column"),
        ({"dims": {"sequence_length": 3}}, "line 1: a length of 3 leaves no room"),
        ({"proto": bert((3, 8))}, r"takes 3 texts at a time, and .*a\.txt has 2"),
        ({"proto": fm.residual_network()}, r"a\.txt: text needs a model that takes input_ids"),
    ],
)
def test_text_that_cannot_be_read_is_refused(read, arguments, message):
    with pytest.raises(rivloom.Error, match=message):
        read(**arguments)


def test_a_model_without_a_tokenizer_is_told_to_take_tensors(read, tmp_path):
    read()
    (tmp_path / "tokenizer.json").unlink()
    onnx.save(bert(), tmp_path / "m.onnx")
    for model in (bert(), tmp_path / "m.onnx"):
        with pytest.raises(rivloom.Error, match=r"needs a tokenizer.*as an \.npz file"):
            rivloom.quantize(model, calibration=tmp_path / "a.txt")


@pytest.mark.parametrize("call", [rivloom.quantize, rivloom.compile])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": "absent.txt"}, "the calibration data absent.txt does not exist"),
        ({"evaluation": ["a.txt", "a.csv"]}, "a.csv holds no samples of a known kind"),
        ({"train": "blank.txt"}, "every line is blank"),
        ({"evaluation": "a.txt", "labels": "absent.txt"}, "cannot read absent.txt"),
        ({"calibration": None}, "need sample inputs"),
    ],
)
def test_wrong_data_is_refused_before_the_export(call, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"a.txt": TEXT, "a.csv": TEXT, "blank.txt": "\n \n"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("rivloom.frontends.exporters.choice.exported", None)
    with pytest.raises(rivloom.Error, match=message):
        call("m.pt2", precision="int8", **{"calibration": "a.txt", **options})
