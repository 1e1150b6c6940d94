"""Names of nodes, tensors and dimensions stay text, in every file and in the files' own names."""

import html.parser
import re

import pytest

import rivloom
from support import onnx_models as om
from support import tools
from support.sample_programs import HOSTILE, snapshot

NAMES = (*HOSTILE, "../../up", "/rooted\0\u2028'`$(x)", "??=define ??/", "-->]]>&lt;\\")


def named(names):
    """Each name in turn is a node's and a tensor's, and all together are a dimension's."""
    tensors = [f"{name}0" for name in names]
    nodes = [
        om.node("Softmax", "x", "y", name=name, axis=at % 2) for at, name in enumerate(names[1:])
    ]
    nodes[0].op_type, nodes[0].name = "Add", names[0]
    nodes[0].input.append(names[1])
    del nodes[0].attribute[:]
    for at, step in enumerate(nodes):
        step.input[0], step.output[0] = tensors[at : at + 2]
    proto = om.model(nodes, {tensors[0]: ("".join(names), 3), names[1]: om.weights(3)})
    proto.graph.output[0].name = tensors[-1]
    return proto


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The same model with hostile names, and with plain ones."""
    found = []
    for names in (NAMES, [f"name{at}_" for at in range(len(NAMES))]):
        program = rivloom.compile(
            named(names), dims={"".join(names): rivloom.Range(1, 5)}, dump_ir=True
        )
        found.append(tmp_path_factory.mktemp("root") / "a" / "b" / "out")
        found[-1].parent.mkdir(parents=True)
        program.save(found[-1], emit=["c"])
    return found


def test_no_name_decides_where_a_file_goes(folders):
    hostile, plain = (snapshot(folder.parents[2]) for folder in folders)
    assert hostile.keys() == plain.keys()


def test_no_name_reaches_the_machine_code(folders):
    hostile, plain = (snapshot(folder) for folder in folders)
    assert hostile["model.o"] == plain["model.o"]
    assert rivloom.load(folders[0]).verify(model=named(NAMES), per_layer=True).ok


def test_no_name_adds_a_line_or_a_control_character_to_any_text(folders):
    hostile, plain = (snapshot(folder) for folder in folders)
    texts = [name for name in hostile if re.search(r"\.[sch]$|html$|json$|^ir/", name)]
    assert len(texts) > 15
    for name in texts:
        lines = hostile[name].decode().split("\n")
        assert all(line.isprintable() for line in lines), name
        assert len(lines) == len(plain[name].split(b"\n")), name


@pytest.mark.parametrize(
    ("name", "language"), [("model.s", "assembler-with-cpp"), ("model.c", "c")]
)
def test_clang_makes_the_same_of_the_text_whatever_the_names(folders, name, language):
    flags = [
        "--target=riscv64",
        "-march=rv64gcv_zba_zbb_zicbop_zvfh",
        "-ffreestanding",
        "-trigraphs",
    ]
    command = [
        tools.llvm("clang"),
        *flags,
        "-Werror",
        "-Wno-unused-command-line-argument",
        "-x",
        language,
    ]
    outputs = []
    for folder in folders:
        tools.run(
            *command,
            "-c",
            folder / name,
            "-o",
            made := folder.parents[3] / f"{folder.parents[2].name}.o",
        )
        outputs.append(made.read_bytes())
    assert outputs[0] == outputs[1]


def test_no_name_adds_a_tag_to_the_page(folders):
    def tags(folder):
        found, parser = [], html.parser.HTMLParser()
        parser.handle_starttag = lambda *tag: found.append(tag)
        parser.handle_endtag = parser.handle_comment = found.append
        parser.feed((folder / "report.html").read_text())
        return found

    hostile, plain = map(tags, folders)
    assert hostile == plain
    assert len(plain) > 100
