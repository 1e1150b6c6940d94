"""Whole random graphs, as machine code, against onnxruntime."""

import pytest

import rivloom
from support import onnx_models as om
from support.random_graphs import RandomGraph

MACHINES = [
    ("spacemit-k1", {}),
    ("spacemit-k1", {"vlen": 128}),
    ("generic-rv64v", {}),
    ("generic-rv64v", {"vlen": 1024}),
    # Caches this small make small models take the blocked paths that large ones do.
    ("spacemit-k1", {"memory.l1.size": "2 KiB", "memory.l2.size": "8 KiB"}),
    ("spacemit-k1", {"vlen": 4096}),
    ("asic61", {}),
    ("mcu-vector", {"memory.dtcm.size": "8 MiB", "memory.itcm.size": "1 MiB"}),
]


@pytest.mark.parametrize("seed", range(200))
def test_a_random_graph_agrees_with_onnxruntime(seed):
    model = RandomGraph(seed).build()
    target, settings = MACHINES[seed % len(MACHINES)]
    inputs = om.random_inputs(model, seed=seed)
    result = rivloom.compile(model, target, settings=settings).run(inputs)
    om.assert_same_outputs(list(result.outputs.values()), om.run_onnxruntime(model, inputs), 1e-4)
