"""Every private name of another library that asyncrl uses. Check these when one is upgraded.

Each is imported on first use, so that this file needs none of the libraries.
"""

import asyncio
import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

_PLACES = {
    "dynamo": "torch._dynamo",
    "inductor": "torch._inductor",
    "InvalidCxxCompiler": "torch._inductor.exc:InvalidCxxCompiler",
    "scan": "torch._higher_order_ops:scan",
    "fused_adam_": "torch:_fused_adam_",
    **{f"foreach_{x}": f"torch:_foreach_{x}" for x in ("add_", "copy_", "lerp_", "mul_", "norm")},
    "GlooOptions": "torch.distributed:ProcessGroupGloo._Options",
    # Hydra's public `compose` uses a global, which a user's own `@hydra.main` may hold.
    "ConfigLoader": "hydra._internal.config_loader_impl:ConfigLoaderImpl",
    "ConfigSearchPath": "hydra._internal.config_search_path_impl:ConfigSearchPathImpl",
    # `@hydra.main` is the public way to its launchers, and would parse the command line itself.
    "Hydra": "hydra._internal.hydra:Hydra",
    # Unlike gymnasium.spec, this is what `make` uses: it takes `module:id` and no version.
    "find_env_spec": "gymnasium.envs.registration:_find_spec",
}

running_loop, set_running_loop = asyncio._get_running_loop, asyncio._set_running_loop
tensor_version = attrgetter("_version")
tensor_base = attrgetter("_base")
tensor_use_count = attrgetter("_use_count")
parser_options = attrgetter("_option_string_actions")
rewards_since_last_turn = attrgetter("_cumulative_rewards")
reset_some_envs = attrgetter("_reset")
"""Of an envpool, whose `async_reset` resets them all."""


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(name)
    return pkgutil.resolve_name(_PLACES[name])


def with_fields(options: Any, **fields: object) -> Any:
    """The options of a torch.distributed back end, which has only private names for them."""
    for name, value in fields.items():
        setattr(options, f"_{name}", value)
    return options


def sbatch_script(executor: Any) -> str:
    return executor._make_submission_file_text(executor._submitit_command_str, "")


@contextlib.contextmanager
def changing_envpool_options(change: Callable[[dict[str, Any]], dict[str, Any]]) -> Iterator[None]:
    """Of every pool that is made within this, by any of envpool's functions."""
    registry = pkgutil.resolve_name("envpool.registration:registry")
    make = registry._make_env_spec
    registry._make_env_spec = lambda name, **options: make(name, **change(options))
    try:
        yield
    finally:
        del registry._make_env_spec


@contextlib.contextmanager
def outside_task() -> Iterator[None]:
    """From Python 3.14, a thread that is in one task cannot enter another loop's."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    if task:
        asyncio._leave_task(loop, task)
    try:
        yield
    finally:
        if task:
            asyncio._enter_task(loop, task)
