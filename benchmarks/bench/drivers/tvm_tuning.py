"""MetaSchedule's evolutionary search and XGBoost cost model, judged by simulated cycles."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType

import tvm
from tvm.s_tir import meta_schedule

Measure = Callable[[tvm.IRModule, int | None], int | None]
"""The cycles of a whole model, if it is right. It may be stopped at the given limit."""

_ROUND = 16
_PATIENCE = 4
"""A trial stops at this many times the best so far: the cost model has learnt enough by then."""
_CYCLES_A_SECOND = 1e9


def tune(
    module: tvm.IRModule, target: tvm.target.Target, rules: str, trials: int, measure: Measure
) -> tvm.IRModule:
    """Each kernel in turn gets `trials`, inside the model, and keeps the best schedule found."""
    _skip_foreign_intrinsics()
    best = measure(module, None)
    for name, kernel in module.functions_items():
        if not isinstance(kernel, tvm.tirx.PrimFunc):
            continue
        search = _Search(kernel, target, rules, trials)
        while candidates := search.propose():
            costs = []
            for candidate in candidates:
                trial = module.clone()
                trial[name] = candidate.sch.mod["main"].without_attr("global_symbol")
                costs.append(cycles := measure(trial, best and _PATIENCE * best))
                if cycles and (best is None or cycles < best):
                    best, module = cycles, trial
            search.learn(candidates, costs)
    return module


def _skip_foreign_intrinsics() -> None:
    """MetaSchedule imports those of every back end, which takes half a minute."""
    for name in ("arm_cpu", "cuda", "hexagon", "rocm", "x86"):
        sys.modules[f"tvm.s_tir.tensor_intrin.{name}"] = ModuleType(name)


def _space(rules: str) -> meta_schedule.SpaceGenerator:
    """`target` leaves the choice to TVM, which then uses its RVV intrinsics where they match."""
    if rules == "target":
        return meta_schedule.space_generator.PostOrderApply()
    return meta_schedule.space_generator.PostOrderApply(
        sch_rules=rules, postprocs=rules, mutator_probs=rules
    )


class _Search:
    def __init__(
        self, kernel: tvm.tirx.PrimFunc, target: tvm.target.Target, rules: str, trials: int
    ) -> None:
        module = tvm.IRModule({"main": kernel.with_attr("global_symbol", "main")})
        strategy = meta_schedule.search_strategy.EvolutionarySearch(population_size=128)
        self._context = meta_schedule.TuneContext(
            module,
            target=target,
            space_generator=_space(rules),
            search_strategy=strategy,
            num_threads=1,
            rand_state=1,
        )
        self._database = meta_schedule.database.MemoryDatabase()
        self._workload = self._database.commit_workload(module)
        self._model = meta_schedule.cost_model.XGBModel(
            num_warmup_samples=_ROUND, num_tuning_cores=1
        )
        self._context.pre_tuning(trials, _ROUND, database=self._database, cost_model=self._model)

    def propose(self) -> list[meta_schedule.MeasureCandidate]:
        return list(self._context.generate_measure_candidates() or ())

    def learn(
        self, candidates: list[meta_schedule.MeasureCandidate], costs: list[int | None]
    ) -> None:
        results = [
            meta_schedule.runner.RunnerResult([cycles / _CYCLES_A_SECOND], None)
            if cycles
            else meta_schedule.runner.RunnerResult(None, "it does not build, or is wrong")
            for cycles in costs
        ]
        for candidate, result in zip(candidates, results, strict=True):
            if result.run_secs:
                record = meta_schedule.database.TuningRecord(
                    candidate.sch.trace, self._workload, result.run_secs, self._context.target
                )
                self._database.commit_tuning_record(record)
        self._model.update(self._context, candidates, results)
        self._context.notify_runner_results(candidates, results)
