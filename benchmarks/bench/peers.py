"""The other compilers: their pinned packages, and the flags from which each gets its best."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from bench.records import digest
from bench.workloads import Workload

HARNESS_REVISION = 1
"""Raise it with any change to the drivers or the harness that could alter a peer's figures."""
TUNING_TRIALS = 64


@dataclass(frozen=True)
class Variant:
    name: str
    options: tuple[str, ...]
    suits: Callable[[Workload], bool] = lambda workload: True

    @property
    def is_tuned(self) -> bool:
        return any(option.startswith("tune=") for option in self.options)


@dataclass(frozen=True)
class Peer:
    name: str
    """Also that of its module in `drivers`."""
    title: str
    requirements: tuple[str, ...]
    variants: tuple[Variant, ...]
    """The likeliest to win first, since each is stopped once it passes the best before it."""

    def variants_for(self, workload: Workload) -> list[Variant]:
        return [each for each in self.variants if workload.kind != "tiny" and each.suits(workload)]

    def digest(self, variant: Variant) -> str:
        return digest([str(HARNESS_REVISION), *self.requirements, *variant.options])


def _convolves(workload: Workload) -> bool:
    return workload.has_convolutions


def _is_small(workload: Workload) -> bool:
    return not workload.is_network


def _is_operator(workload: Workload) -> bool:
    return workload.kind == "operator"


def _is_convolution(workload: Workload) -> bool:
    return _is_operator(workload) and _convolves(workload)


def _is_matmul(workload: Workload) -> bool:
    return workload.graph is not None and "MatMul" in workload.graph.body


_ONNX = ("onnx==1.24.0", "numpy==2.4.6")
_O3 = (
    "--iree-opt-level=O3",
    "--iree-llvmcpu-use-fast-min-max-ops",
    "--iree-llvmcpu-loop-vectorization",
)
_TILING = "--iree-opt-data-tiling"
_TILED = (*_O3, _TILING, "--iree-global-opt-use-im2col-for-convs")
# Unrolling whole loops halves a depthwise convolution. Unrolling in part makes GEMM kernels spill.
_UNROLL = (
    "--iree-llvmcpu-loop-unrolling",
    "--unroll-allow-partial=false",
    "--unroll-runtime=false",
)
_SCALABLE = (
    "--iree-llvmcpu-enable-scalable-vectorization",
    "--iree-llvmcpu-vscale-range=4,4",
    "--iree-experimental-vscale-value=4",
)
_ALL_MICRO_KERNELS = "--iree-llvmcpu-enable-ukernels=all"
_ONE_WORKGROUP = "--iree-llvmcpu-disable-distribution"
# Otherwise IREE folds attention's reshapes into its products, and then cannot compile those.
_WHOLE_MATMULS = (
    _ALL_MICRO_KERNELS,
    "--iree-opt-generalize-matmul=false",
    "--iree-opt-aggressively-propagate-transposes=false",
    "--iree-global-opt-propagate-transposes=false",
)
# Otherwise a pointwise convolution that feeds a padded one gets no data tiling.
_EARLY_IM2COL = (
    _ALL_MICRO_KERNELS,
    "--iree-preprocessing-pass-pipeline="
    "builtin.module(util.func(iree-global-opt-convert-conv-to-im2col))",
)
_CHANNELS_LAST = (
    "--iree-preprocessing-pass-pipeline="
    "builtin.module(iree-preprocessing-convert-conv-to-channels-last)"
)

IREE = Peer(
    "iree",
    "IREE 3.14",
    ("iree-base-compiler[onnx]==3.14.0", *_ONNX),
    (
        Variant("early-scalable", (*_TILED, *_EARLY_IM2COL, *_UNROLL, *_SCALABLE), _convolves),
        Variant("early", (*_TILED, *_EARLY_IM2COL), _convolves),
        Variant("scalable", (*_TILED, *_UNROLL, *_SCALABLE)),
        Variant("tiled", _TILED),
        Variant("unrolled", (*_TILED, *_UNROLL), _convolves),
        Variant("channels-last", (*_TILED, *_UNROLL, *_SCALABLE, _CHANNELS_LAST), _convolves),
        Variant("direct", (*_O3, _TILING, *_UNROLL, *_SCALABLE, _CHANNELS_LAST), _is_convolution),
        Variant("untiled", _O3, _is_small),
        Variant("micro-kernels", (*_TILED, _ALL_MICRO_KERNELS), lambda at: not _convolves(at)),
        Variant("undistributed", (*_TILED, *_UNROLL, *_SCALABLE, _ONE_WORKGROUP), _is_convolution),
        Variant("whole-matmuls", (*_TILED, *_WHOLE_MATMULS), lambda at: at.kind == "transformer"),
    ),
)
TVM = Peer(
    "tvm",
    "TVM 0.27",
    (
        *("apache-tvm==0.27.0.post1", "apache-tvm-ffi==0.1.14.post0", *_ONNX),
        *("xgboost-cpu==3.2.0", "cloudpickle==3.1.3", "psutil==7.2.2"),  # for MetaSchedule
    ),
    (
        Variant("fast-math", ("fast-math",)),
        Variant("channels-last", ("fast-math", "channels-last"), _convolves),
        Variant("tuned", ("fast-math", f"tune=llvm:{TUNING_TRIALS}"), _is_operator),
        Variant("tuned-rvv", ("fast-math", f"tune=target:{TUNING_TRIALS}"), _is_matmul),
    ),
)
EMX = Peer(
    "emx",
    "emx-onnx-cgen 1.4",
    ("emx-onnx-cgen==1.4.0", *_ONNX),
    (Variant("fast-math", ("-O3", "-ffast-math")),),
)
PEERS = {peer.name: peer for peer in (IREE, TVM, EMX)}
