"""The policy and the learner, as one Loop sees them."""

from collections.abc import Hashable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol, runtime_checkable

from asyncrl.data import Nest, Step


@runtime_checkable
class Agent(Protocol):
    """Chooses actions and takes in what they led to. In evaluation it stores nothing.

    ```
    action = await agent.act(step)
    step = await loop.step(action)
    await agent.observe(action, step)
    ```
    """

    deterministic: bool
    """True in an evaluation with `eval.deterministic`. A Loop that chooses should obey it too."""

    async def act(self, step: Step) -> Nest:
        """The action for `step.obs`, which the env's action space contains."""

    async def observe(
        self, action: Nest, step: Step, extras: dict[str, Nest] | None = None
    ) -> None:
        """Complete the latest `act` with the step that it led to. Train on `step.reward`.

        `extras` reach the loss as `batch.extras`, and need the same keys and shapes at each step.
        An `act` that is not observed is not trained on.
        """

    async def query(self, method: str, inputs: dict[str, Nest], policy: str | None = None) -> Nest:
        """Call a public method of the model on one row of inputs, and give that row of its result.

        The method gets a `Batch` of tensors, with the questions of all Loops as its rows. It has
        the weights that `act` would have. Nothing is stored, and no memory or noise moves on.
        """

    async def store(
        self, step: Step, action: Nest, next_step: Step, extras: dict[str, Nest] | None = None
    ) -> None:
        """Keep a step whose action the Loop chose, for an off-policy algorithm.

        It needs no `act` and makes no forward pass. So a Loop can play a whole episode first, and
        then store its steps with the episode's outcome in their `extras`.
        """

    def endpoint(self) -> AbstractAsyncContextManager[str]:
        """For a language model: `async with` it, for the `base_url` of any OpenAI client.

        The calls that are made there belong to this episode, and the next `observe` completes
        them, whatever its `action`. The address dies with the block.
        """


class Agents(Protocol):
    """The `agent` of a MultiAgentLoop. It plays all of the env's agents, each by its policy."""

    async def act(self, steps: Mapping[Hashable, Step]) -> dict[Hashable, Nest]:
        """An action for each agent whose step is not done."""

    async def observe(
        self,
        actions: Mapping[Hashable, Nest],
        steps: Mapping[Hashable, Step],
        extras: Mapping[Hashable, dict[str, Nest]] | None = None,
    ) -> None:
        """Each step completes its agent's latest `act`, which in a turn-based env is an older one.

        `actions` are the ones just taken, and `extras` are by agent, for the agents in `steps`.
        """

    async def query(self, method: str, inputs: dict[str, Nest], policy: str | None = None) -> Nest:
        """As `Agent.query`. With several policies, `policy` says whose model to ask."""

    def assign(self, agent: Hashable, policy: str) -> None:
        """From now on `agent` is played by `policy`, which is one of `policies_for(agent)`."""

    def policies_for(self, agent: Hashable) -> list[str]:
        """The policies whose `agents` include it, and then those that the Learner has added."""

    def policy_of(self, agent: Hashable) -> str: ...
