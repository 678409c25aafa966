r"""Scheduling jobs on a cluster, against the usual rules. docs/scheduling.md has the results.

asyncrl train env=scheduling.Cluster algo=scheduling.SchedulingPPO stop.steps=3e5 \
    actors.loops=64 launcher=inline run.dir=runs/jobs
python scheduling.py runs/jobs
"""

import argparse
import bisect
import math
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import asyncrl

NODES = 32
JOBS = 100
LONGEST = 100  # Minutes, as is every time here.
LOAD = 0.8
HORIZONS = (0, 2, 8, 32)

# A stream of jobs is named by its seed, and no seed is in two of these.
TEST = range(500)
VALIDATION = range(500, 700)
TRAINING = range(700, 2**62)


class Job(NamedTuple):
    arrival: float
    nodes: int
    runtime: float


def stream(number):
    """Poisson arrivals of jobs whose sizes and runtimes are log-uniform."""
    rng = np.random.default_rng(number)
    nodes = np.rint(NODES ** rng.random(JOBS)).astype(int)
    runtime = LONGEST ** rng.random(JOBS)
    mean_area = (NODES - 1) / math.log(NODES) * (LONGEST - 1) / math.log(LONGEST)
    arrival = rng.exponential(mean_area / (NODES * LOAD), JOBS).cumsum()
    return list(map(Job, arrival.tolist(), nodes.tolist(), runtime.tolist()))


class Cluster(gymnasium.Env):
    """Action i starts the job at place i of the queue, and the last waits for the next event.

    The return of an episode is minus the mean wait of its jobs. `reset` draws a training stream,
    unless it gets `options={"jobs": [Job, ...]}`.
    """

    def __init__(self, slots=32):
        self.slots = slots
        self.action_space = spaces.Discrete(slots + 1)
        self.observation_space = spaces.Dict(
            queue=spaces.Box(0, np.inf, (slots, 4), np.float32),
            cluster=spaces.Box(0, np.inf, (len(HORIZONS) + 2,), np.float32),
            action_mask=spaces.MultiBinary(slots + 1),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if options and "jobs" in options:
            jobs = options["jobs"]
        else:
            jobs = stream(self.np_random.integers(TRAINING.start, TRAINING.stop))
        if not jobs or not all(1 <= job.nodes <= NODES and job.runtime > 0 for job in jobs):
            raise ValueError(f"Give at least one job, each of 1 to {NODES} nodes and some runtime.")
        self.count = len(jobs)
        self.future = deque(sorted(jobs, key=lambda job: job.arrival))
        self.queue = []  # Oldest first.
        self.running = []  # (end, nodes), soonest first.
        self.starts = []  # (job, time)
        self.now, self.free = 0.0, NODES
        self._next_event()
        return self._observe(), {}

    def step(self, action):
        if not self._mask()[action]:
            raise ValueError(f"Action {action} is not legal now. Choose one in `action_mask`.")
        waited = 0.0
        if action == self.slots:
            waited += self._next_event()
        else:
            job = self.queue.pop(action)
            self.free -= job.nodes
            self.starts.append((job, self.now))
            bisect.insort(self.running, (self.now + job.runtime, job.nodes))
        # The policy is only asked when it has a job to start.
        while (self.queue or self.future) and not any(self._fits()):
            waited += self._next_event()
        return self._observe(), -waited / self.count, len(self.starts) == self.count, False, {}

    def room_for(self, nodes):
        """When that many nodes are first free if nothing more starts, and how many are then."""
        time, free = self.now, self.free
        for end, released in self.running:
            if free >= nodes and end > time:
                break
            time, free = end, free + released
        return time, free

    def _next_event(self):
        """Move to the next arrival or end, and give the time that all jobs waited meanwhile."""
        arrival = self.future[0].arrival if self.future else math.inf
        time = min(arrival, self.running[0][0] if self.running else math.inf)
        waited, self.now = len(self.queue) * (time - self.now), time
        while self.running and self.running[0][0] <= time:
            self.free += self.running.pop(0)[1]
        while self.future and self.future[0].arrival <= time:
            self.queue.append(self.future.popleft())
        return waited

    def _fits(self):
        return [job.nodes <= self.free for job in self.queue[: self.slots]]

    def _mask(self):
        mask, fits = np.zeros(self.slots + 1, np.int8), self._fits()
        mask[: len(fits)] = fits
        mask[-1] = bool(self.running or self.future)
        return mask

    def _observe(self):
        queue = np.zeros((self.slots, 4), np.float32)
        for slot, job in enumerate(self.queue[: self.slots]):
            delay = self.room_for(job.nodes)[0] - self.now
            logs = (math.log1p(x) / 2 for x in (job.nodes, job.runtime, delay))
            queue[slot] = job.nodes / NODES, *logs
        busy = [sum(n for end, n in self.running if end > self.now + x) / NODES for x in HORIZONS]
        cluster = np.array([*busy, len(self.queue) / 10, len(self.future) / JOBS], np.float32)
        return {"queue": queue, "cluster": cluster, "action_mask": self._mask()}


def mlp(inputs, width):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh())


class JobScorer(asyncrl.Model):
    """One network scores every job, so what it learns about one slot holds for all of them."""

    def __init__(self, *args, width=64):
        super().__init__(*args)
        job, cluster = (self.observation_space[key].shape[-1] for key in ("queue", "cluster"))
        self.job = mlp(job + cluster, width)
        self.whole = mlp(width + cluster, width)
        self.start_head, self.wait_head, self.value_head = (nn.Linear(width, 1) for _ in range(3))

    def forward(self, inputs):
        queue, cluster = inputs.obs["queue"], inputs.obs["cluster"]
        # Most slots are empty, so only those with a job go through the network.
        rows, slots = queue[:, :, 0].nonzero(as_tuple=True)
        jobs = self.job(torch.cat([queue[rows, slots], cluster[rows]], -1))
        total = jobs.new_zeros(queue.shape[0], jobs.shape[1]).index_add(0, rows, jobs)
        whole = self.whole(torch.cat([total / 10, cluster], -1))
        start = queue.new_zeros(queue.shape[:2])
        start[rows, slots] = self.start_head(jobs).squeeze(-1)
        logits = torch.cat([start, self.wait_head(whole)], -1)
        logits = logits.masked_fill(inputs.obs["action_mask"] == 0, -1e9)
        policy = torch.distributions.Categorical(logits=logits, validate_args=False)
        return asyncrl.Batch(policy=policy, value=self.value_head(whole).squeeze(-1))

    def act(self, inputs, deterministic):
        policy = self(inputs).policy
        action = policy.mode if deterministic else policy.sample()
        return {"action": action, "log_prob": policy.log_prob(action)}

    def value(self, inputs):
        return self(inputs).value


class SchedulingPPO(asyncrl.PPO):
    @dataclass
    class Config(asyncrl.PPO.Config):
        # A discount counts decisions and not minutes, so needless waiting would put costs off.
        gamma: float = asyncrl.setting(1.0, "Discount.", ge=0, le=1)
        lr: float = asyncrl.setting(3e-3, "Learning rate.", ge=0)
        lr_schedule: Literal["constant", "linear"] = asyncrl.setting("linear", "As for PPO.")
        batch_size: int = asyncrl.setting(2048, "Env steps per batch.", ge=1)
        epochs: int = asyncrl.setting(4, "Passes over each batch.", ge=1)
        gae_lambda: float = asyncrl.setting(0.8, "Less than PPO's: arrivals are noise.", ge=0, le=1)

    Model = JobScorer


# A rule gives the queued job to start now, or None to wait. It sees the whole queue.


def fcfs(cluster):
    """The oldest job. If it does not fit, all wait."""
    job = cluster.queue[0]
    return job if job.nodes <= cluster.free else None


def easy(cluster):
    """As `fcfs`, but a later job may pass the oldest if that does not delay the oldest."""
    if job := fcfs(cluster):
        return job
    oldest = cluster.queue[0]
    time, free = cluster.room_for(oldest.nodes)
    for job in fitting(cluster):
        if cluster.now + job.runtime <= time or job.nodes <= free - oldest.nodes:
            return job
    return None


def sjf(cluster):
    """The shortest job. If it does not fit, all wait."""
    job = min(cluster.queue, key=lambda job: job.runtime)
    return job if job.nodes <= cluster.free else None


def sjf_fit(cluster):
    """The shortest job of those that fit."""
    return min(fitting(cluster), key=lambda job: job.runtime)


def smallest_fit(cluster):
    """The job with the least nodes x runtime of those that fit."""
    return min(fitting(cluster), key=lambda job: job.nodes * job.runtime)


def fitting(cluster):
    return [job for job in cluster.queue if job.nodes <= cluster.free]


RULES = {
    "FCFS": fcfs,
    "FCFS, EASY backfilling": easy,
    "SJF": sjf,
    "SJF, first fit": sjf_fit,
    "smallest area, first fit": smallest_fit,
}


def follow(rule, jobs):
    """The `(job, start time)` pairs of a rule. With a slot for each job, none is out of reach."""
    env, done = Cluster(slots=len(jobs)), False
    env.reset(options={"jobs": jobs})
    while not done:
        job = rule(env)
        _, _, done, _, _ = env.step(env.queue.index(job) if job else env.slots)
    return env.starts


@torch.no_grad()
def play(run, streams):
    """The same for a trained policy, on all streams at once so that they share forward passes."""
    model = asyncrl.load(run).model
    envs = [Cluster(slots=int(model.action_space.n) - 1) for _ in streams]
    live = {env: env.reset(options={"jobs": x})[0] for env, x in zip(envs, streams, strict=True)}
    while live:
        obs = torch.utils.data.default_collate(list(live.values()))
        actions = model.act(asyncrl.Batch(obs=obs), deterministic=True)["action"].tolist()
        steps = {env: env.step(action) for env, action in zip(live, actions, strict=True)}
        live = {env: obs for env, (obs, _, done, _, _) in steps.items() if not done}
    return [env.starts for env in envs]


def waits(schedules):
    return np.array([[start - job.arrival for job, start in starts] for starts in schedules])


def compare(runs, numbers=TEST):
    """The waits of each rule, as [stream, job], and of the runs, as [run, stream, job]."""
    streams = [stream(number) for number in numbers]
    rules = {name: waits(follow(rule, x) for x in streams) for name, rule in RULES.items()}
    return rules, np.array([waits(play(run, streams)) for run in runs])


def paired(ours, theirs):
    """The mean over streams of the difference in mean wait, and the ends of its 95% interval."""
    difference = ours.mean(-1) - theirs.mean(-1)
    mean, error = difference.mean(), difference.std(ddof=1) / math.sqrt(len(difference))
    return mean, mean - 1.96 * error, mean + 1.96 * error


def report(rules, learned):
    def row(name, x, ours, theirs):
        mean, low, high = paired(ours, theirs)
        interval = f"{mean:+.1f} ({low:+.1f} to {high:+.1f})"
        print(f"{name:26}{x.mean():10.1f}{x.max(-1).mean():14.0f}   {interval}")

    print(f"{'minutes':26}{'mean wait':>10}{'longest wait':>14}   all runs minus this (95%)")
    for name, x in rules.items():
        row(name, x, learned.mean(0), x)
    best = min(rules, key=lambda name: rules[name].mean())
    print(f"\n{'':53}this minus {best} (95%)")
    for i, x in enumerate(learned):
        row(f"run {i}", x, x, rules[best])


def plot(rules, learned, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    rows = rules | {f"PPO, run {i}": x for i, x in enumerate(learned)}
    colours = ["tab:gray"] * len(rules) + ["tab:blue"] * len(learned)
    measures = {"Mean wait": np.mean, "Longest wait in a stream": np.max}
    for axes, title in zip(figure.subplots(1, 2, sharey=True), measures, strict=True):
        means = [measures[title](x, -1).mean() for x in rows.values()]
        axes.bar_label(axes.barh(list(rows), means, color=colours), fmt="%.0f", padding=3)
        axes.set(title=title, xlabel="minutes", xlim=(0, 1.12 * max(means)))
        axes.yaxis.set_inverted(True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compare trained schedulers with the rules.")
    parser.add_argument("runs", nargs="+", help="run folders")
    parser.add_argument("--validation", action="store_true", help="use the streams for tuning")
    parser.add_argument("--quick", action="store_true", help="use only the first 5 streams")
    parser.add_argument("--plot", metavar="FILE", help="also draw the result; needs matplotlib")
    args = parser.parse_args()
    torch.set_num_threads(1)
    numbers = VALIDATION if args.validation else TEST
    results = compare(args.runs, numbers[:5] if args.quick else numbers)
    report(*results)
    if args.plot:
        plot(*results, args.plot)
