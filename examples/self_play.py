"""Self-play against a pool of past versions, in a game for two that PettingZoo has.

python self_play.py [tictactoe | connect_four] [STEPS]
"""

import sys

import asyncrl

PAST = [f"past_{i}" for i in range(4)]
# Each can play either side. `first` keeps its starting weights, so weak play is never forgotten.
POLICIES = {"main": {"agents": "*"}} | {
    name: {"agents": "*", "frozen": True} for name in ["first", *PAST]
}


class SelfPlayPPO(asyncrl.PPO):
    """Now and then, the oldest of the past versions becomes a copy of the one in training."""

    class Config(asyncrl.PPO.Config):
        snapshot_every: int = asyncrl.setting(200, "Optimiser steps between copies.", ge=1)

    def update(self, batches, *args):
        before = self.updates // self.config.snapshot_every
        metrics = super().update(batches, *args)
        if (now := self.updates // self.config.snapshot_every) > before:
            self.set_weights({PAST[now % len(PAST)]: self.get_weights()["main"]})
        return metrics


class SelfPlayLoop(asyncrl.MultiAgentLoop):
    """`main` takes a side at random. In evaluation, the other side plays any legal move."""

    async def run_episode(self):
        steps = await self.reset()
        ours, theirs = self.np_random.permutation(self.env.possible_agents).tolist()
        opponent = str(self.np_random.choice(["first", *PAST]))
        self.agent.assign(ours, "main")
        self.agent.assign(theirs, opponent if self.training else "first")
        while not steps.done:
            if self.training or theirs not in steps:
                actions = await self.agent.act(steps)
            else:
                legal = steps[theirs].obs["action_mask"].nonzero()[0]
                actions = {theirs: self.np_random.choice(legal)}
            steps = await self.step(actions)
            await self.agent.observe(actions, steps)
        rival = ("first" if opponent == "first" else "past") if self.training else "random"
        self.log(f"wins_against_{rival}", steps[ours].reward > 0)
        self.log(f"losses_against_{rival}", steps[ours].reward < 0)


def train(game="tictactoe", steps=300_000, **settings):
    return asyncrl.train(
        SelfPlayPPO,
        env=game,
        loop=SelfPlayLoop,
        policies=POLICIES,
        algo={"batch_size": 2048, "rollout": 32, "epochs": 6, "lr": 2e-3, "lr_schedule": "linear"}
        | {"entropy_coef": 0.02},
        model={"hidden": [128, 128], "activation": "relu", "normalize_obs": False},
        actors={"loops": 64},
        stop={"steps": steps},
        eval={"every": 50_000, "episodes": 200},
        **settings,
    )


if __name__ == "__main__":
    run = train(*sys.argv[1:])
    for row in run.metrics:
        if (wins := row.get("eval/wins_against_random")) is not None:
            print(f"At step {row['eval/env_steps']:,.0f} it won {wins:.0%} against random play.")
    rates = asyncrl.evaluate(run, 1000)["metrics"]
    wins, losses = rates["wins_against_random"], rates["losses_against_random"]
    print(f"In 1,000 games against a random player it wins {wins:.1%} and loses {losses:.1%}.")
