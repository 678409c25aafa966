"""TorchRL's side of a job. It is a library of parts, so the training loops are the user's."""

from collections.abc import Callable
from typing import Any

import gymnasium
import torch
from job import Job, Recorder
from peer_init import initialise
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import envs, modules, objectives
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, LazyTensorStorage, ReplayBuffer, Unbounded
from torchrl.objectives.value import GAE

Update = Callable[[TensorDict, int], None]
"""Trains on a batch, given the steps that came before it."""


class AtariPool(envs.EnvBase):
    """TorchRL's own wrapper of envpool needs a release from before Gymnasium."""

    def __init__(self, job: Job) -> None:
        import envpool

        super().__init__(batch_size=[job.envs])
        self.pool = envpool.make_gymnasium(job.env, num_envs=job.envs, seed=job.seed)
        frames = Unbounded((job.envs, *self.pool.observation_space.shape), dtype=torch.uint8)
        self.observation_spec = Composite(observation=frames, shape=self.batch_size)
        self.action_spec = Categorical(int(self.pool.action_space.n), self.batch_size)
        self.reward_spec = Unbounded((job.envs, 1))

    def _reset(self, given: TensorDict | None) -> TensorDict:
        frames = self.observation_spec.zero()
        ended = given.get("_reset", None) if given is not None else None
        ids = torch.arange(len(frames)) if ended is None else ended.flatten().nonzero().flatten()
        frames["observation"][ids] = torch.from_numpy(self.pool.reset(ids.numpy())[0])
        return frames

    def _step(self, given: TensorDict) -> TensorDict:
        frames, reward, terminated, truncated, _ = self.pool.step(given["action"].numpy())
        done = (terminated | truncated)[:, None]
        step = {"observation": frames, "reward": reward[:, None], "done": done, "terminated": done}
        return TensorDict(step, self.batch_size)

    def _set_seed(self, seed: int | None) -> None:
        """A pool is seeded when it is made."""


def make_env(job: Job) -> envs.EnvBase:
    if job.envpool:
        env = AtariPool(job)
    elif job.envs == 1:
        env = envs.GymEnv(job.env).append_transform(envs.DoubleToFloat())
    else:  # Several times faster than its own SerialEnv.
        same_step = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
        vector = gymnasium.make_vec(job.env, job.envs, "sync", vector_kwargs=same_step)
        env = envs.GymWrapper(vector, categorical_action_encoding=True)
    env.set_seed(job.seed * job.envs)
    return env.append_transform(envs.RewardSum())


def actor_and_critic(job: Job, env: envs.EnvBase) -> tuple[Any, Any]:
    def actor(net: nn.Module, key: str) -> Any:
        return modules.ProbabilisticActor(
            TensorDictModule(net, [key], ["logits"]),
            in_keys=["logits"],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        )

    choices = int(env.action_spec.space.n)
    if not job.atari:
        size = env.observation_spec["observation"].shape[-1]
        policy, value = (modules.MLP(size, n, num_cells=[64, 64]) for n in (choices, 1))
        return actor(policy, "observation"), modules.ValueOperator(value)
    nature = {"num_cells": [32, 64, 64], "kernel_sizes": [8, 4, 3], "strides": [4, 2, 1]}
    cnn = modules.ConvNet(4, **nature, activation_class=nn.ReLU)
    body = nn.Sequential(Scale(), cnn, nn.Linear(3136, 512), nn.ReLU())
    both = modules.ActorValueOperator(
        TensorDictModule(body, ["observation"], ["features"]),
        actor(nn.Linear(512, choices), "features"),
        modules.ValueOperator(nn.Linear(512, 1), ["features"]),
    )
    return both.get_policy_operator(), both.get_value_operator()


class Scale(nn.Module):
    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels / 255


def ppo(job: Job, env: envs.EnvBase) -> tuple[Any, Update]:
    actor, critic = actor_and_critic(job, env)
    initialise(actor, critic)
    gae = GAE(
        gamma=job.gamma,
        lmbda=job.gae_lambda,
        value_network=critic,
        average_gae=True,
        shifted=job.atari,
        deactivate_vmap=True,
    )
    # With the head alone as its critic, the loss runs the shared CNN once and not twice.
    head = critic[-1] if job.atari else critic
    loss = objectives.ClipPPOLoss(
        actor,
        head,
        clip_epsilon=job.clip,
        entropy_bonus=bool(job.entropy),
        entropy_coeff=job.entropy,
        critic_coeff=0.5,
        functional=False,
    )
    adam = torch.optim.Adam(loss.parameters(), job.lr)

    def update(batch: TensorDict, steps: int) -> None:
        if job.anneal_lr:
            adam.param_groups[0]["lr"] = job.lr * (1 - steps / job.steps)
        with torch.no_grad():
            rows = gae(batch).exclude("next", "collector").reshape(-1)
        for _ in range(job.epochs):
            for indices in torch.randperm(len(rows)).split(job.minibatch):
                backward(loss(rows[indices]), adam)
                nn.utils.clip_grad_norm_(adam.param_groups[0]["params"], 0.5)
                adam.step()

    return actor, update


def sac(job: Job, env: envs.EnvBase) -> tuple[Any, Update]:
    size, actions = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]
    shape = {"num_cells": [256, 256], "activation_class": nn.ReLU}
    net = nn.Sequential(modules.MLP(size, 2 * actions, **shape), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=modules.TanhNormal,
    )
    q = modules.ValueOperator(modules.MLP(size + actions, 1, **shape), ["observation", "action"])
    loss = objectives.SACLoss(actor, q, loss_function="l2")
    loss.make_value_estimator(gamma=job.gamma)
    targets = objectives.SoftUpdate(loss, tau=0.005)
    adam = torch.optim.Adam(loss.parameters(), job.lr)
    buffer = ReplayBuffer(storage=LazyTensorStorage(1_000_000), batch_size=job.minibatch)

    def update(batch: TensorDict, steps: int) -> None:
        buffer.extend(batch)
        if steps >= job.learning_starts:
            for _ in range(batch.numel()):
                backward(loss(buffer.sample()), adam)
                adam.step()
                targets.step()

    return actor, update


def backward(losses: TensorDict, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    sum(value for key, value in losses.items() if key.startswith("loss_")).backward()


def main(job: Job) -> None:
    torch.set_num_threads(job.threads)
    torch.manual_seed(job.seed)
    env, recorder, steps = make_env(job), Recorder(job), 0
    actor, update = (ppo if job.algorithm == "ppo" else sac)(job, env)
    random = job.learning_starts or None
    for batch in Collector(env, actor, frames_per_batch=job.batch, init_random_frames=random):
        ends = batch["next"].transpose(0, -1) if batch.ndim > 1 else batch["next"]  # Time first.
        recorder.returns.extend(ends["episode_reward"][ends["done"]].tolist())
        update(batch, steps)
        steps += batch.numel()
        recorder.trained(steps)


if __name__ == "__main__":
    main(Job.given())
