"""Train the PPO of Stable-Baselines3 and of asyncrl, publish both, and reproduce each.

asyncrl registry serve &
ASYNCRL_TOKEN=$(cat registry/token) python share.py http://127.0.0.1:8000 [REPOSITORY [REF]]
"""

import sys

import asyncrl


def main(registry: str, source: str = "DLR-RM/stable-baselines3", ref: str | None = None) -> None:
    repo = asyncrl.Repo(source, ref, trust=True)
    runs = [
        repo.build("PPO", "MlpPolicy", "CartPole-v1").call("learn", 10_000),
        asyncrl.train("ppo", env="cartpole", stop={"steps": 10_000}, quiet=True),
    ]
    for run in runs:
        result = asyncrl.evaluate(run, trust=True, video=f"{run.id}.webm")
        print(f"{run.summary['name']} scores {result['return_mean']:.1f}")
        for name, place in {"web": registry, "file": "published.yaml"}.items():
            asyncrl.publish(run.evaluations[-1], place)  # The training run goes with it.
            pulled = asyncrl.pull(run.id, place, f"pulled/{name}-{run.id}")
            asyncrl.rerun(pulled, trust=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
