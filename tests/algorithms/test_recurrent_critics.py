"""SAC, TD3, DDPG and their kin with memory, against references that go step by step."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import TransformObservation

import asyncrl
from asyncrl import Batch
from asyncrl.envs.tasks import Recall
from asyncrl.errors import ConfigError
from asyncrl.models.config import ModelConfig
from asyncrl.replay import Buffer
from tests.probes import Counter, Pixels, Sampled, algorithm_named, continuous

VECTOR, GAMMA, N_STEP, BURN_IN, WIDTH = Box(-1, 1, (2,)), 0.9, 2, 3, 5
EPISODES = [(7, "truncated"), (2, "terminated"), (9, "terminated"), (1, "truncated")]


class SignedRecall(Recall):
    """The last action earns its own value if the cue was 1, and the opposite if it was -1."""

    action_space = Box(-1, 1, (1,), np.float32)

    def step(self, action):
        obs, _, done, truncated, info = super().step(0)
        return obs, float(done * action[0] * (2 * self._cue - 1)), done, truncated, info


def make(name, **settings):
    """A recurrent learner whose target network has other weights than its model."""
    torch.manual_seed(0)
    algorithm = algorithm_named(name) if isinstance(name, str) else name
    config = algorithm.Config(gamma=GAMMA, n_step=N_STEP, memory_size=WIDTH, **settings)
    model = algorithm.Model(VECTOR, VECTOR, ModelConfig(hidden=[16], recurrent=True), config)
    learner = algorithm(model, config)
    for weight in learner.target.parameters():
        weight += 0.3 * torch.randn_like(weight)
    return learner, model


def replayed(config):
    """Every step of some episodes, each with a stale state, and sequences that are drawn there."""
    random, buffer, steps = np.random.default_rng(0), Buffer(100, N_STEP, GAMMA, seed=0), []
    for length, ending in EPISODES:
        obs = random.normal(size=(length + 1, 1, 2)).astype("f")
        state = random.normal(size=(length + 1, 1, WIDTH)).astype("f")
        last = np.arange(length)[:, None] == length - 1
        episode = Batch(obs=obs[:-1], next_obs=obs[1:], state=state[:-1], next_state=state[1:])
        episode.action = random.uniform(-1, 1, (length, 1, 2)).astype("f")
        episode.reward = random.normal(size=(length, 1)).astype("f")
        episode.update({flag: last & (flag == ending) for flag in ("terminated", "truncated")})
        buffer.insert(episode)
        for time in range(length):
            steps.append(Batch(episode.map(lambda x, t=time: torch.tensor(x[t])), time=time))
    sampler = asyncrl.Sequences(length=4, burn_in=BURN_IN)
    sampler.replay, sampler.np_random, sampler.algo = buffer, random, config
    return steps, sampler.sample(24).map(torch.from_numpy)


def state_before(model, steps, first, id):
    """From the state stored where the burn-in starts, act on each step up to that id."""
    start = first - min(steps[first].time, BURN_IN)
    state = steps[start].state
    for earlier in range(start, id):
        with torch.set_grad_enabled(earlier >= first):
            state = model.act(Batch(obs=steps[earlier].obs, state=state), True)["next_state"]
    return state


def plain_loss(learner, model, steps, batch):
    """The critics' loss, the actor's loss and the priorities, one step at a time, with no noise."""
    is_soft, target = isinstance(learner, asyncrl.SAC), learner.target
    critic_loss, gains, priorities = 0, [], {}
    for time, column in (~batch.padding).nonzero().tolist():
        ids = batch.id[~batch.padding[:, column], column].tolist()
        span = ids[time : time + N_STEP]
        step, last = steps[span[0]], steps[span[-1]]
        features = model.features(step.obs, state=state_before(model, steps, ids[0], span[0]))
        with torch.no_grad():
            own, trailing = (
                x.features(last.next_obs, state=state_before(x, steps, ids[0], span[-1] + 1))
                for x in (model, target)
            )
            action = (model.actor(own) if is_soft else target.actor(trailing))[0].tanh()
            returns = sum(GAMMA**k * steps[id].reward for k, id in enumerate(span))
            if not last.terminated:
                returns = returns + GAMMA ** len(span) * target.critics(trailing, action).min()
        error = model.critics(features, step.action) - returns
        critic_loss += batch.weight[time, column] * error.square().mean() / batch.weight.numel()
        priorities[time, column] = error.abs().mean().item()
        features = features.detach()
        values = model.critics(features, model.actor(features)[0].tanh(), frozen=True)
        gains.append(values.min() if is_soft else values[0, 0])
    return critic_loss, -torch.stack(gains).mean(), priorities


@pytest.mark.parametrize(
    ("name", "settings"),
    [("sac", {"temperature": 0, "learn_temperature": False}), ("ddpg", {}), ("td3", {})],
)
def test_the_loss_its_gradients_and_the_priorities_are_those_of_going_step_by_step(
    name, settings, monkeypatch
):
    learner, model = make(name, **settings)
    steps, batch = replayed(learner.config)
    assert batch.padding.any() and batch.burn_in["padding"].any()
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    critic_loss, actor_loss, priorities = plain_loss(learner, model, steps, batch)
    loss = learner.joint_loss({"default": batch})
    torch.testing.assert_close(loss, critic_loss + actor_loss)

    def gradients(loss, *parts):
        weights = [weight for part in parts for weight in part.parameters()]
        return torch.autograd.grad(loss, weights, retain_graph=True)

    by_critics = model.memory, model.to_memory, model.critics
    torch.testing.assert_close(gradients(loss, *by_critics), gradients(critic_loss, *by_critics))
    torch.testing.assert_close(gradients(loss, model.actor), gradients(actor_loss, model.actor))
    ids, found = (x.reshape(batch.id.shape) for x in learner.take_priorities()["default"])
    assert ((ids == -1) == batch.padding.numpy()).all()
    assert {place: found[place] for place in priorities} == pytest.approx(priorities, abs=1e-5)


@pytest.mark.parametrize("name", ["sac", "td3", "redq", "tqc"])
def test_padding_changes_neither_the_weights_nor_the_metrics(name):
    results = []
    for junk in (0.0, 5.0):
        learner, model = make(name)
        batch = replayed(learner.config)[1]
        for key in ("obs", "next_obs", "action", "reward"):
            batch[key][batch.padding] = junk
        batch.burn_in["obs"][batch.burn_in["padding"]] = junk
        metrics = learner.update(batch.map(lambda x: x[None]))
        results.append([metrics, dict(model.named_parameters())])
    torch.testing.assert_close(*results)


def test_the_targets_memory_trails_the_models():
    learner, model = make("sac", tau=0.25)
    before = [weight.clone() for weight in learner.target.memory.parameters()]
    learner.update(replayed(learner.config)[1].map(lambda x: x[None]))
    moved = [x.lerp(y, 0.25) for x, y in zip(before, model.memory.parameters(), strict=True)]
    torch.testing.assert_close(list(learner.target.memory.parameters()), moved)


def test_a_subclass_that_leaves_out_the_state_is_refused():
    class Forgetful(asyncrl.SAC):
        def returns(self, model, batch):
            return model.features(batch.next_obs).sum(1)

    learner, _ = make(Forgetful)
    with pytest.raises(ValueError, match=r"needs its state too.*state=batch\.next_state"):
        learner.joint_loss({"default": replayed(learner.config)[1]})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sac", {"algo": {"sde": True}}),
        ("ddpg", {"algo": {"noise": "ou"}, "inference": "server"}),
        ("td3", {"replay": {"prioritized": True}, "algo": {"n_step": 3}}),
        ("redq", {"replay": {"sampler": asyncrl.Sampler}}),
        ("tqc", {"env": continuous(Pixels), "replay": {"sampler": {"length": 2, "burn_in": 0}}}),
    ],
)
def test_a_recurrent_run_evaluates_resumes_and_loads(replay_train, name, settings):
    algo = {"batch_size": 2, "updates_per_step": 0.125, "memory_size": 4} | settings.get("algo", {})
    settings = {"env": "Pendulum-v1", "stop": {"steps": 48}} | settings | {"algo": algo}
    run = replay_train(name, model={"recurrent": True}, eval={"episodes": 1}, **settings)
    if settings["env"] == "Pendulum-v1":
        run = asyncrl.resume(run, stop={"steps": 64}, quiet=True)
        assert np.isfinite(asyncrl.evaluate(run, 1)["return_mean"])
    policy = asyncrl.load(run)
    obs = policy.model.observation_space.sample()
    first, second = policy.act(obs), policy.act(obs)
    policy.reset()
    assert np.isfinite(policy.value(obs)) and policy.act(obs) == first != second


def test_the_batch_size_counts_sequences_and_has_a_smaller_default(tmp_path):
    shapes = []

    class Watching(asyncrl.TD3):
        def prepare(self, model, batch):
            shapes.append(batch.reward.shape[1:])
            return batch

    for number, chosen in enumerate([{}, {"batch_size": 256}]):
        asyncrl.train(
            Watching,
            env=continuous(Counter),
            model={"recurrent": True, "hidden": [4]},
            algo={"learning_starts": 32, "updates_per_step": 1 / 32} | chosen,
            stop={"steps": 64},
            launcher="inline",
            run={"dir": tmp_path / str(number)},
            quiet=True,
        )
    assert shapes == [(16, 16), (16, 256)]


@pytest.mark.parametrize(
    ("name", "model", "message"),
    [
        ("crossq", {}, "crossq needs model.recurrent=false"),
        ("xqc", {}, "xqc needs model.recurrent=false"),
        ("sac", {"actor_keys": ["a"], "critic_keys": ["a", "b"]}, "Remove model.critic_keys or"),
    ],
)
def test_what_cannot_have_memory_is_refused(replay_train, name, model, message):
    with pytest.raises(ConfigError, match=message):
        env = lambda: Sampled(Dict(a=VECTOR, b=VECTOR), VECTOR)  # noqa: E731
        replay_train(name, env=env, model=model | {"recurrent": True})


class Remembering(asyncrl.OffPolicyModel):
    """A model of a user's own, with a value for each of two actions."""

    def __init__(self, *args):
        super().__init__(*args)
        self.encoder = self.make_encoder()
        self.state_size = self.encoder.size
        self.memory = self.make_memory(self.state_size)
        self.head = torch.nn.Linear(self.state_size, 2)

    def memory_input(self, obs):
        return self.encoder(self.preprocess(obs))

    def forward(self, obs, state):
        features, next_state = self.memory(self.memory_input(obs), state)
        return self.head(features), next_state

    def act(self, inputs, deterministic):
        q, next_state = self(inputs.obs, inputs.state)
        scores = q if deterministic else torch.rand_like(q)
        return {"action": scores.argmax(1), "next_state": next_state}


class OwnQLearning(asyncrl.OffPolicyLearner):
    Model = Remembering

    def loss(self, model, batch):
        value = model(batch.obs, batch.state)[0].gather(1, batch.action[:, None])[:, 0]
        next_value = self.target(batch.next_obs, batch.target_state)[0].amax(1)
        return self.regress(batch, value, batch.reward + batch.discount * next_value)


def recalled(replay_train, algorithm, env, recurrent):
    run = replay_train(
        algorithm,
        env=lambda: env(3),
        model={"recurrent": recurrent},
        algo={"lr": 0.005, "updates_per_step": 0.25, "tau": 0.05, "learning_starts": 200},
        replay={"sampler": {"length": 4, "burn_in": 2}} if recurrent else {},
        stop={"steps": 1400},
    )
    return asyncrl.evaluate(run, 100)["return_mean"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recurrent"), [("sac", True), ("td3", True), ("ddpg", True), ("sac", False)]
)
def test_only_a_recurrent_actor_recalls_a_cue(replay_train, name, recurrent):
    score = recalled(replay_train, name, SignedRecall, recurrent)
    assert score > 0.6 if recurrent else abs(score) < 0.3


@pytest.mark.slow
def test_a_new_algorithm_whose_model_names_its_memory_recalls_a_cue(replay_train):
    assert recalled(replay_train, OwnQLearning, Recall, True) == 1


def pendulum_without_speed():
    angle = Box(-1, 1, (2,), np.float32)
    return TransformObservation(gymnasium.make("Pendulum-v1"), lambda obs: obs[:2], angle)


@pytest.mark.long
@pytest.mark.timeout(2400)
@pytest.mark.parametrize(("recurrent", "seed"), [(True, 0), (True, 1), (False, 0)])
def test_only_recurrent_sac_swings_up_a_pendulum_whose_speed_is_hidden(tmp_path, recurrent, seed):
    run = asyncrl.train(
        "sac",
        env=pendulum_without_speed,
        model={"recurrent": recurrent},
        stop={"steps": 30_000, "score": -220, "window": 20},
        seed=seed,
        run={"dir": tmp_path},
        quiet=True,
    )
    score = asyncrl.evaluate(run, 50)["return_mean"]
    print(f"recurrent={recurrent} seed {seed}: {score:.0f} after {run.summary['env_steps']} steps")
    assert (score >= -300) == recurrent
