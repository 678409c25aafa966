"""LeanRL's side of a job. Its script runs from a checkout, with stand-ins for some of its imports.

The scripts date from older versions of gym, envpool and tensordict. The stand-ins give them those
interfaces, and a clock in place of their progress bar. Networks and updates stay as they are.
"""

import ast
import math
import runpy
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium
from job import Job, Recorder

SCRIPTS = {
    "ppo": "ppo_atari_envpool_torchcompile.py",
    "sac": "sac_continuous_action_torchcompile.py",
}


def arguments(job: Job) -> list[str]:
    values: dict[str, Any] = {"env-id": job.env, "seed": job.seed, "total-timesteps": job.steps}
    if job.algorithm == "sac":  # It has 256x256 networks, and one update of each for each step.
        values |= {"batch-size": job.minibatch, "learning-starts": job.learning_starts}
        values |= {"policy-lr": job.lr, "q-lr": job.lr}
    else:
        values |= {"num-envs": job.envs, "num-steps": job.rollout, "update-epochs": job.epochs}
        values |= {"num-minibatches": job.batch // job.minibatch, "learning-rate": job.lr}
        values |= {"clip-coef": job.clip, "ent-coef": job.entropy}
    on_a_gpu = job.device == "cuda"
    flags = {"compile": job.compile, "cudagraphs": job.compile and on_a_gpu, "cuda": on_a_gpu}
    words = [f"--{name}={value}" for name, value in values.items()]
    return words + [f"--{name}" if on else f"--no-{name}" for name, on in flags.items()]


def adjusted(source: str, supplied: Iterable[str]) -> str:
    """Without the imports of the names that are supplied, and without patches to `Categorical`."""
    module, statements = ast.parse(source), []
    for node in module.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            node.names = [x for x in node.names if (x.asname or x.name) not in supplied]
            if node.names:
                statements.append(node)
        elif not ast.unparse(node).startswith("Categorical."):  # torch now has that fix itself.
            statements.append(node)
    module.body = statements
    return ast.unparse(module)


class Clock:
    """Stands in for a progress bar, each of whose items trains on a batch of the job."""

    def __init__(self, items: Iterable[int], job: Job, recorder: Recorder) -> None:
        self._items, self._batch, self._recorder = items, job.batch, recorder

    def __iter__(self) -> Iterator[int]:
        for count, item in enumerate(self._items, 1):
            yield item
            self._recorder.trained(count * self._batch)

    def set_description(self, text: str) -> None:
        pass


class OldWrapper:
    """As in gym before 0.26, where `reset` gives no info and `step` gives four values."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self) -> Any:
        return self.env.reset()

    def step(self, actions: Any) -> tuple:
        return self.env.step(actions)


class OldPool(OldWrapper):
    def reset(self) -> Any:
        return self.env.reset()[0]

    def step(self, actions: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        return obs, reward, terminated | truncated, info


class OldVectorEnv(gymnasium.vector.SyncVectorEnv):
    """As in Gymnasium before 1.0, which resets in the step that ends an episode."""

    def __init__(self, makers: list[Callable[[], gymnasium.Env]]) -> None:
        super().__init__(makers, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP)

    def step(self, actions: Any) -> tuple:
        *results, info = super().step(actions)
        if "final_obs" in info:
            ends = [{"episode": {"r": x}} for x in info["final_info"]["episode"]["r"]]
            info = {"final_observation": info["final_obs"], "final_info": ends}
        return *results, info


def for_ppo() -> dict[str, Any]:
    import envpool

    return {
        "gym": SimpleNamespace(Wrapper=OldWrapper, spaces=gymnasium.spaces),
        "envpool": SimpleNamespace(make=lambda *x, **options: OldPool(envpool.make(*x, **options))),
    }


def for_sac() -> dict[str, Any]:
    from tensordict.nn import TensorDictModule

    def of_first_output(function: Callable[[Any], tuple], **keys: list[str]) -> TensorDictModule:
        return TensorDictModule(lambda obs: function(obs)[0], **keys)

    vector = SimpleNamespace(SyncVectorEnv=OldVectorEnv)
    gym = SimpleNamespace(**vars(gymnasium) | {"vector": vector})
    return {"gym": gym, "TensorDictModule": of_first_output}


def main(job: Job) -> None:
    recorder = Recorder(job)

    def log(values: dict[str, Any], step: int) -> None:
        score = float(values["episode_return"])
        recorder.returns.clear()
        if not math.isnan(score):  # It is NaN until an episode has ended.
            recorder.returns.append(score)

    stand_ins = (for_sac if job.algorithm == "sac" else for_ppo)() | {
        "wandb": SimpleNamespace(init=lambda **_: None, log=log),
        "tqdm": SimpleNamespace(tqdm=lambda items: Clock(items, job, recorder)),
    }
    # It runs from a file, because torch's compiler reads the source of what it compiles.
    script = Path(job.folder, SCRIPTS[job.algorithm])
    script.write_text(adjusted(Path(job.script).read_text(), stand_ins))
    sys.argv[1:] = arguments(job)
    runpy.run_path(str(script), stand_ins, "__main__")


if __name__ == "__main__":
    main(Job.given())
