"""The execution plans that a graph has created for ops and chosen tensors. Any thread may call."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from engine.execution.backend import Executor
from engine.graphs.plan import ExecutionPlan
from engine.interrupts import create_lock

_MAX_PLANS = 32
_MAX_SUBGRAPH_BYTES = 512 * 1024 * 1024
"""Each compiled subgraph has its own packed copy of the weights that it uses."""


class PlanCache:
    def __init__(self) -> None:
        self.full_executor: Executor | None = None
        self._lock = create_lock()
        self._plans: OrderedDict[Hashable, ExecutionPlan] = OrderedDict()

    def get_plan(self, key: Hashable, create_plan: Callable[[], ExecutionPlan]) -> ExecutionPlan:
        """One whose subgraph failed to compile is created again."""
        with self._lock:
            plan = self._plans.get(key)
            if plan is None or (plan.build_dependency and plan.build_dependency.value is not None):
                self._evict_plans()
                plan = self._plans[key] = create_plan()
            self._plans.move_to_end(key)
            return plan

    def _evict_plans(self) -> None:
        """Drop the least recently used. Their pending jobs keep them alive."""
        plans = self._plans
        while len(plans) >= _MAX_PLANS or (
            len(plans) > 2 and self._count_subgraph_bytes() > _MAX_SUBGRAPH_BYTES
        ):
            plans.popitem(last=False)

    def _count_subgraph_bytes(self) -> int:
        # A router has no executor until its subgraph is compiled.
        full = self.full_executor
        executors = (getattr(plan.router, "executor", full) for plan in self._plans.values())
        return sum(executor.nbytes for executor in executors if executor and executor is not full)
