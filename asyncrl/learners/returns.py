"""Returns and advantages for on-policy algorithms, as pure functions of `[time, batch]` tensors."""

import torch
from torch import Tensor


def gae(
    *,
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float,
) -> Tensor:
    """Generalised advantage estimates (Schulman et al. 2016). Adding `value` gives the returns.

        delta[t] = reward[t] + gamma * (1 - terminated[t]) * next_value[t] - value[t]
        advantage[t] = delta[t] + gamma * lam * (1 - done[t]) * advantage[t + 1]

    A truncation bootstraps from `next_value`, that of the final observation, and cuts the trace.
    """
    delta = reward + gamma * next_value.masked_fill(terminated, 0) - value
    return _discounted_sum(delta, gamma * lam * ~(terminated | truncated))


def vtrace(
    *,
    ratio: Tensor,
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float = 1.0,
    max_rho: float = 1.0,
    max_c: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """V-trace's returns and advantages (Espeholt et al. 2018). With a ratio of 1 they are GAE's.

        error[t] = min(max_rho, ratio[t]) * delta[t] + min(max_c, ratio[t]) * later[t]
        later[t] = gamma * lam * (1 - done[t]) * error[t + 1]
        returns[t] = value[t] + error[t]
        advantage[t] = delta[t] + later[t]

    `ratio` is the learner's probability of each action over the actor's, and `delta` is as in
    `gae`. The advantage is not yet weighted by its own step's ratio.
    """
    delta = reward + gamma * next_value.masked_fill(terminated, 0) - value
    discount = gamma * lam * ~(terminated | truncated)
    error = _discounted_sum(ratio.clamp_max(max_rho) * delta, ratio.clamp_max(max_c) * discount)
    advantage = delta.clone()
    advantage[:-1] += discount[:-1] * error[1:]
    return value + error, advantage


def _discounted_sum(term: Tensor, discount: Tensor) -> Tensor:
    """sum[t] = term[t] + discount[t] * sum[t + 1], doubling the span covered in each pass."""
    total, discount, span = term.clone(), discount.to(term.dtype, copy=True), 1
    while span < len(term):
        total[:-span] = torch.addcmul(total[:-span], discount[:-span], total[span:])
        discount[:-span] = discount[:-span] * discount[span:]
        span *= 2
    return total
