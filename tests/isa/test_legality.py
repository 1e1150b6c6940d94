"""The register rules of RVV 1.0. Most cases are the specification's own, from section 5."""

import pytest

from rivloom.errors import Error
from rivloom.isa.assembler import assemble
from rivloom.isa.instruction_set import instruction_set
from rivloom.isa.legality import immediate_problem, vector_problem
from rivloom.isa.registers import VType
from rivloom.targets import load_target


def problem(text, sew=32, lmul_log2=0, isa="rv64gv"):
    isa = instruction_set(isa)
    (line,) = assemble(text, isa).items
    found = immediate_problem(isa, line.instruction, line.arguments)
    if found or not line.instruction.is_vector:
        return found
    vtype = VType(sew, lmul_log2) if sew else None
    return vector_problem(isa, line.instruction, line.arguments, vtype)


@pytest.mark.parametrize(
    "case",
    [
        ("vadd.vv v8, v8, v8", 32, 3),
        ("vnsrl.wi v0, v0, 3", 32, 0),
        ("vzext.vf4 v0, v6", 32, 3),
        ("vmseq.vv v0, v8, v16, v0.t", 32, 3),
        ("vmseq.vv v8, v8, v16", 32, 3),
        ("vredsum.vs v0, v8, v3, v0.t", 32, 3),
        ("vredsum.vs v9, v8, v9", 32, 3),
        ("vle8.v v1, (a0)", 32, 2),
        ("vl2re8.v v2, (a0)", None),
        ("vlseg3e32.v v26, (a0)", 32, 1),
        ("vwadd.vv v0, v1, v3",),
        ("vmadc.vvm v0, v8, v16, v0",),
        ("vmulh.vv v1, v2, v3", 32, 0, "rv64i_zve64x"),
        ("vmulh.vv v1, v2, v3", 64),
        ("vfncvt.f.f.w v1, v2", 16, 0, "rv32if_zvfhmin"),
        ("flh f0, 0(a0)", 32, 0, "rv32i_zfbfmin"),
        ("vsetvli a0, a1, e8, mf8, ta, ma",),
    ],
    ids=str,
)
def test_legal_operands_pass(case):
    assert problem(*case) is None


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (("vadd.vv v2, v4, v8", 32, 2), "v2 cannot start a group of 4"),
        (("vl4re8.v v2, (a0)",), "v2 cannot start a group of 4"),
        (("vle64.v v0, (a0)", 8, 1), "a group of 16"),
        (("vnsrl.wi v0, v16, 3", 32, 3), "a group of 16"),
        (("vnsrl.wi v1, v0, 3",), "overlaps the source v0"),
        (("vzext.vf4 v0, v4", 32, 3), "overlaps the source v4"),
        (("vzext.vf2 v1, v1",), "overlaps the source v1"),
        (("vmseq.vv v9, v8, v16", 32, 3), "overlaps the source v8"),
        (("vadd.vv v0, v1, v2, v0.t",), "overlaps the mask"),
        (("vmerge.vvm v0, v1, v2, v0",), "overlaps"),
        (("vse32.v v0, (a0), v0.t",), "reads v0 at two element widths"),
        (("vmerge.vvm v1, v0, v2, v0",), "reads v0 at two element widths"),
        (("vnsrl.wv v4, v2, v3",), "reads v3 at two element widths"),
        (("vlseg3e32.v v8, (a0)", 32, 2), "a group of 12"),
        (("vlseg3e32.v v30, (a0)", 32, -1), "v30 cannot start a group of 3"),
        (("vluxseg2ei32.v v8, (a0), v9",), "overlaps the source v9"),
        (("vwadd.vv v0, v0, v3",), "overlaps the source v0"),
        (("vslideup.vi v1, v1, 1",), "overlaps the source v1"),
        (("vrgather.vv v1, v2, v1",), "overlaps the source v1"),
        (("vmsbf.m v0, v1, v0.t",), "overlaps the mask"),
        (("vadc.vvm v0, v1, v2, v0",), "overlaps"),
        (("vlm.v v0, (a0)", None), "no valid vector type"),
        (("vmulh.vv v1, v2, v3", 64, 0, "rv64g_zve64d"), "no form"),
        (("vsmul.vv v1, v2, v3", 64, 0, "rv64g_zve64d"), "no form"),
        (("vfadd.vv v1, v2, v3", 64, 0, "rv64g_zve64f"), "no form"),
        (("vfncvt.rod.f.f.w v1, v2", 16, 0, "rv32if_zvfhmin"), "no form"),
        (("vfwadd.wf v2, v4, f0", 16), "no form"),
        (("vfwmaccbf16.vv v2, v4, v5", 32, 0, "rv64gv_zvfbfwma"), "no form"),
        (("vadd.vv v1, v2, v3", None), "no valid vector type"),
        (("vfadd.vv v1, v2, v3", 8), "no form"),
        (("vfadd.vv v1, v2, v3", 16), "no form"),
        (("vzext.vf8 v1, v2", 32), "no form"),
        (("vle64.v v2, (a0)", 32, 0, "rv32if_zve32f"), "no form"),
        (("vsetvli a0, a1, e64, mf2, ta, ma",), "does not support"),
        (("vsetvli a0, a1, e64, m1, ta, ma", 32, 0, "rv32if_zve32f"), "does not support"),
        (("fadd.s f0, f1, f2, 5",), "rounding mode 5 is reserved"),
    ],
    ids=str,
)
def test_illegal_operands_are_explained(case, message):
    assert message in (problem(*case) or "")


@pytest.mark.parametrize(
    ("isa", "vlen", "message"),
    [
        ("rv64gcv", 64, "at least 128"),
        ("rv64gcv_zvl512b", 256, "at least 512"),
        ("rv64gc_zvl256b", 256, "no vectors"),
        ("rv64gcv_zvl100b", 256, "zvl100b"),
    ],
)
def test_a_vector_length_must_meet_what_the_isa_string_demands(isa, vlen, message):
    with pytest.raises(Error, match=message):
        load_target(settings={"isa": isa, "vlen": vlen})
    assert load_target(settings={"isa": "rv64gcv_zvl256b"}).vlen == 256
