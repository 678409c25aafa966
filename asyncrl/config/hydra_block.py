"""Holds Hydra's own settings, from the `hydra:` block of config files and from overrides, and fills
in `${...}` references. The `Composer` makes these objects, and the commands read them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asyncrl.config.overrides import Override, as_typed, key_of
from asyncrl.errors import ConfigError
from asyncrl.runs.files import flatten

_FILLED_IN = ("runtime.", "overrides.", "job.config_name", "job.override_dirname")
_REFUSED = {
    "help.": "asyncrl has its own --help",
    "hydra_help.": "asyncrl has its own --help",
    "job.id": "a launcher sets it",
    "job.num": "a launcher sets it",
    "sweeper.max_batch_size": "--jobs says how many trials run at once",
}


class HydraBlock:
    """`node` is Hydra's settings as plain values, and `usual` is what they are by default."""

    def __init__(self, node: dict[str, Any], usual: dict[str, object]) -> None:
        self.node, defaults = node, flatten(usual)
        self.choices: dict[str, str] = node["runtime"]["choices"]
        self.given = {
            key: x
            for key, x in flatten(node).items()
            if x != defaults.get(key) and not key.startswith(_FILLED_IN)
        }
        """The settings that the user has changed, by dotted key."""
        for start, reason in _REFUSED.items():
            for key in (key for key in self.given if key.startswith(start)):
                raise ConfigError(f"hydra.{key} cannot apply, because {reason}. Remove it.")

    @property
    def is_multirun(self) -> bool:
        return getattr(self.node["mode"], "name", None) == "MULTIRUN"

    @property
    def plugins(self) -> list[str]:
        """The launcher and the sweeper, unless they are Hydra's basic ones."""
        kinds = [kind for kind in ("launcher", "sweeper") if f"{kind}._target_" in self.given]
        return [f"hydra/{kind}={self.choices[f'hydra/{kind}']}" for kind in kinds]

    @property
    def has_sweeper(self) -> bool:
        """Whether a plugin chooses the trials."""
        return "sweeper._target_" in self.given

    def with_params(self, words: Sequence[str]) -> list[str]:
        """Put the sweeps of `hydra.sweeper.params` before `words`, unless a word sets their key."""
        params, typed = self.node["sweeper"].get("params") or {}, set(map(key_of, words))
        return [*(f"{key}={x}" for key, x in params.items() if key_of(key) not in typed), *words]

    @property
    def job_keys(self) -> list[str]:
        """The changed settings that have an effect only if Hydra itself runs the job."""
        logs = ["job_logging", "hydra_logging"]
        logs = [f"{x}." for x in logs if self.choices[f"hydra/{x}"] not in ("disabled", "none")]
        starts = "callbacks.", "verbose", "job.chdir", "output_subdir", *logs
        return [f"hydra.{key}" for key, x in self.given.items() if x and key.startswith(starts)]

    def refuse_job_keys(self, command: str) -> None:
        for key in self.job_keys:
            raise ConfigError(
                f"{key} applies only to `asyncrl train` in a shell, and not to {command}. "
                "Remove it."
            )

    def describe_job(self, overrides: Sequence[Override], number: int | None) -> None:
        """Fill in `hydra.job` as Hydra would, for a single run or for trial `number` of a sweep."""
        job, style = self.node["job"], self.node["job"]["config"]["override_dirname"]
        named = sorted(as_typed(x) for x in overrides if x.key not in style["exclude_keys"])
        job["override_dirname"] = style["item_sep"].join(named).replace("=", style["kv_sep"])
        job["name"] = self.given.get("job.name", "asyncrl")
        job["num"] = job["id"] = number or 0
        self.node["runtime"]["output_dir"] = (
            "${hydra.run.dir}" if number is None else "${hydra.sweep.dir}/${hydra.sweep.subdir}"
        )


class Resolver:
    """Fills in each `${...}`. `${now:...}` gives the same moment in every call of one Resolver."""

    def __init__(self) -> None:
        self._cache: dict[str, object] = {}

    def __call__(self, wanted: Any, values: dict[str, Any], block: HydraBlock) -> Any:
        """Resolve `wanted`, whose references are to `values` and to Hydra's settings."""
        if "${" not in repr(wanted):
            return wanted
        whole = wanted is values
        try:
            root = OmegaConf.create(values | {"hydra": block.node, "wanted": not whole and wanted})
            OmegaConf.set_cache(root, self._cache or OmegaConf.get_cache(root))
            with _as_hydra_config(root):
                found = {key: _plain(root[key]) for key in (values if whole else ["wanted"])}
        except OmegaConfBaseException as error:
            key = error.full_key if whole else wanted
            raise ConfigError(f"{key}: {str(error).splitlines()[0]}") from None
        self._cache = OmegaConf.get_cache(root)
        return found if whole else found["wanted"]


def _plain(value: object) -> object:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


@contextlib.contextmanager
def _as_hydra_config(root: DictConfig) -> Iterator[None]:
    """Make `${hydra:...}` read from `root`, unless Hydra is running a job with its own settings."""
    holder: Any = HydraConfig.instance()
    before = holder.cfg
    holder.cfg = root if before is None else before
    try:
        yield
    finally:
        holder.cfg = before
