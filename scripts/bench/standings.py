"""How the sides of one workload's stored result compare."""

import math
from typing import Any

import figures
from sides import PEERS
from workloads import FASTEST, WORKLOADS, ZOO, Target


class Standings:
    def __init__(self, name: str, result: dict[str, Any]) -> None:
        self.name, self.workload, self.result = name, WORKLOADS[name], result
        finished = {s: [x for x in runs if "failed" not in x] for s, runs in result["runs"].items()}
        self.runs = {side: runs for side, runs in finished.items() if runs}
        # The runs with the Zoo's settings stop once solved, so their returns compare with none.
        self.scored = {side: runs for side, runs in self.runs.items() if not side.endswith(ZOO)}
        self.failures = {
            side: reasons
            for side, runs in result["runs"].items()
            if (reasons := [x["failed"] for x in runs if "failed" in x])
        }
        self.ours = next(iter(self.workload.sides))
        self.peers = [side for side in self.runs if side.startswith(tuple(PEERS))]
        self.less_is_better = self.workload.figure == "solved"

    def median(self, side: str, figure: str | None = None) -> float:
        return figures.spread(self.runs[side], figure or self.workload.figure)[0]

    def fastest(self, of: str = FASTEST) -> str | None:
        if of == FASTEST:
            among = [side for side in self.peers if side in self.result.get("rivals", self.peers)]
        else:
            among = [side for side in self.runs if side.startswith(of)]
        among = [side for side in among if math.isfinite(self.median(side))]
        return (min if self.less_is_better else max)(among, key=self.median, default=None)

    def ratio(self, side: str, of: str = FASTEST, value: float | None = None) -> float | None:
        """None if either has no figure."""
        if value is None and (best := self.fastest(of)):
            value = self.median(best)
        known = value and side in self.runs and math.isfinite(self.median(side))
        return self.median(side) / value if known else None

    def meets(self, target: Target) -> tuple[float | None, bool]:
        if (ratio := self.ratio(self.ours, target.of, target.value)) is None:
            return None, False
        return ratio, ratio <= target.ratio if self.less_is_better else ratio >= target.ratio
