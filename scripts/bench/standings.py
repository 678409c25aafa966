"""How the sides of one workload's stored result compare."""

import math
from typing import Any

import figures
from sides import PEERS
from workloads import FASTEST, FLOAT32, WORKLOADS, Target

Results = dict[str, Any]
"""What benchmarks.json holds: a result for each workload that has been run."""


class Standings:
    def __init__(self, name: str, results: Results) -> None:
        self.name, self.workload, self.results = name, WORKLOADS[name], results
        self.result = result = results.get(name, {"runs": {}})
        finished = {s: [x for x in runs if "failed" not in x] for s, runs in result["runs"].items()}
        self.runs = {side: runs for side, runs in finished.items() if runs}
        self.failures = {
            side: reasons
            for side, runs in result["runs"].items()
            if (reasons := [x["failed"] for x in runs if "failed" in x])
        }
        self.ours = next(iter(self.workload.sides))
        self.peers = [side for side in self.runs if side.startswith(tuple(PEERS))]
        in_bf16 = FLOAT32 in result["runs"]
        self.must = self.workload.must_with_bf16 if in_bf16 else self.workload.must
        self.less_is_better = self.workload.figure == "solved"

    def median(self, side: str, figure: str | None = None) -> float:
        return figures.spread(self.runs[side], figure or self.workload.figure)[0]

    def fastest(self, of: str = FASTEST) -> str | None:
        among = self._rivals() if of == FASTEST else [x for x in self.runs if x.startswith(of)]
        among = [side for side in among if math.isfinite(self.median(side))]
        return (min if self.less_is_better else max)(among, key=self.median, default=None)

    def contenders(self) -> list[str]:
        """The fastest peer, and those within the workload's margin of it."""
        if not (best := self.fastest()):
            return self._rivals()
        bound = self.workload.margin * self.median(best)
        return [x for x in self._rivals() if abs(self.median(x) - self.median(best)) <= bound]

    def ratio(self, side: str, of: str = FASTEST, value: float | None = None) -> float | None:
        """None if either has no figure."""
        if of in WORKLOADS:
            other = Standings(of, self.results)
            value = other.median(other.ours) if other.ours in other.runs else None
        elif value is None and (best := self.fastest(of)):
            value = self.median(best)
        known = value and side in self.runs and math.isfinite(self.median(side))
        return self.median(side) / value if known else None

    def meets(self, target: Target, side: str) -> tuple[float | None, bool]:
        if (ratio := self.ratio(side, target.of, target.value)) is None:
            return None, False
        met = ratio <= target.ratio if self.less_is_better else ratio >= target.ratio
        return ratio, met or bool(target.otherwise and self.meets(target.otherwise, side)[1])

    def _rivals(self) -> list[str]:
        return [side for side in self.peers if side in self.result.get("rivals", self.peers)]
