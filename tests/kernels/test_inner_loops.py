"""The compiler's own loops, timed by the simulator and by llvm-mca's model of the K1's core."""

from importlib.resources import files

import networks
import rivloom
from support import tools


def test_the_demo_models_inner_loops_take_the_time_that_llvm_mca_says(tmp_path):
    tools.llvm("llvm-mca")
    rivloom.compile(str(files("rivloom.demo") / "fashion.onnx")).save(tmp_path)
    loops = list(networks.inner_loops((tmp_path / "model.s").read_text()))
    assert len(loops) >= 10
    assert [str(loop) for loop in loops if not loop.ok] == []
