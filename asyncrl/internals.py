"""Every private name of another library that asyncrl uses. Check these when one is upgraded.

Each is imported on first use, so that this file needs none of the libraries.
"""

import pkgutil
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
    # Unlike gymnasium.spec, this is what `make` uses: it takes `module:id` and no version.
    "find_env_spec": "gymnasium.envs.registration:_find_spec",
}

tensor_version = attrgetter("_version")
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
