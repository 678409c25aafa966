"""A pool of opponents that grows during a run."""

import copy

import pytest
import torch

import asyncrl
from tests.games import Opposites


class Growing(asyncrl.PPO):
    """After each batch it adds a policy that always takes the action `its number % 2`."""

    def update(self, batches, *args):
        metrics = super().update(batches, *args)
        number, model = len(self.modules) - 1, copy.deepcopy(self.modules["main"])
        with torch.no_grad():
            model.policy_head.heads[0].layer.bias[number % 2] = 100
        self.add_module(f"past_{number}", model)
        self.freeze_module(f"past_{number}")
        return metrics


class League(asyncrl.MultiAgentLoop):
    async def run_episode(self):
        steps = await self.reset()
        pool = self.agent.policies_for("right")
        self.agent.assign("right", rival := str(self.np_random.choice(pool)))
        actions = await self.agent.act(steps)
        await self.agent.observe(actions, await self.step(actions))
        self.log("pool", len(pool) - 1)
        if rival != "main":
            assert actions["right"] == int(rival.removeprefix("past_")) % 2
            self.log("met", 1)


SETTINGS = {"env": Opposites, "loop": League, "policies": {"main": {"agents": "*"}}}


@pytest.mark.parametrize("settings", [{}, {"inference": "server"}, {"repeatable": False}])
def test_an_added_policy_plays_and_is_evaluated_loaded_and_resumed(train, settings):
    run = train(Growing, stop={"steps": 192}, **SETTINGS, **settings)
    assert run.metrics[0]["loop/pool"] == 0 and run.metrics[-1]["loop/pool"] > 2
    assert asyncrl.evaluate(run, 20)["metrics"] == {"pool": 6, "met": 1}
    assert asyncrl.load(run, policy="past_3").act([1.0]) == 1
    asyncrl.resume(run, stop={"steps": 256}, quiet=True)
    assert run.metrics[6]["loop/pool"] == 6
    assert asyncrl.evaluate(run, 1)["metrics"]["pool"] == 8


def test_a_growing_pool_repeats_on_any_layout(train):
    layouts = {}, {"launcher": "local", "actors": {"processes": 2, "loops": 2}}
    runs = [train(Growing, stop={"steps": 256}, **SETTINGS, **x) for x in layouts]
    assert len({run.summary["weights_digest"] for run in runs}) == 1
