"""A copy of the model that acts and answers questions, with numpy arrays in and out."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from asyncrl import seeds
from asyncrl.compute import devices
from asyncrl.compute.compiled import Compiled
from asyncrl.compute.precision import computing_in
from asyncrl.compute.transfers import download, upload, upload_together, wait_for
from asyncrl.data import Batch, Nest, leaves, length, map_nest, take
from asyncrl.models.blocks import Blocks, Pass, run_passes
from asyncrl.models.model import Model
from asyncrl.models.shared_weights import Weights, load_shared
from asyncrl.rpc.codec import record
from asyncrl.rpc.shared import SharedFile

Method = Callable[[Batch], Nest]

Moment = tuple[int, int, int]
"""When a Loop of a repeatable run acts: its ticket's version and turn, and its count of acts.

It is a plain tuple because one is made at every step."""


class Acting(NamedTuple):
    """How a copy of the model runs."""

    device: str = "cpu"
    deterministic: bool = False
    compile: bool = False
    precision: str = "float32"
    blocks: Blocks | None = None
    """The layout of its passes, if the run is repeatable."""


@record
@dataclass
class Questions:
    """Rows for one method of the model, from the `agent.query` of any number of Loops."""

    method: str
    version: int
    """The weights that must answer them, if the run is repeatable."""
    inputs: dict[str, Nest]
    envs: np.ndarray
    """The env that each row is from."""
    counts: np.ndarray
    """How many questions that env had asked before the row."""


class Inference:
    def __init__(self, model: Model, acting: Acting = Acting()) -> None:  # noqa: B008
        self.model = model.to(acting.device).eval()
        self.version = -1
        """The version of the weights that the model has now."""
        self._versions: dict[int, Weights | SharedFile] = {}
        """In a repeatable run, all the versions that Loops may still ask for."""
        self._acting, self.device = acting, torch.device(acting.device)
        step = Compiled(self._act_step, "The act step", lambda: [model])
        self._compiled = step if acting.compile else None
        self._act: Method = self._compiled or self._act_step
        self._cold = acting.compile
        self._seeds: dict[str, Iterator[int]] = {}
        self._random_methods: set[str] = set()
        self._spare_env: int | None = None
        """The env number of padding. It is kept, because reading it waits for the device."""

    @property
    def compile_seconds(self) -> float:
        return self._compiled.seconds if self._compiled else 0.0

    def load(self, version: int, weights: Weights | SharedFile) -> None:
        with devices.using(self.device, self._acting.precision):
            if isinstance(weights, SharedFile):
                load_shared(self.model, weights)
            else:
                self.model.load_state_dict(map_nest(lambda x: upload(x, self.device), weights))
            wait_for(self.device)  # Another stream may then take the memory of these weights.
        self.version, self._spare_env = version, None

    def receive(self, version: int, weights: Weights | SharedFile, oldest: int) -> None:
        """Take newly published weights. No Loop will ask for a version before the `oldest`."""
        if self._acting.blocks:
            kept = {key: x for key, x in self._versions.items() if key >= oldest}
            self._versions = kept | {version: weights}
        if not self._acting.blocks or self.version < 0:  # The first load frees the model's own.
            self.load(version, weights)

    def seed_passes(self, seed: int) -> None:
        """For evaluation: each pass from now on gets a seed that follows from this one."""
        self._seeds = {"act": itertools.count(seed), "answer": itertools.count(~seed, -1)}

    def act(
        self, inputs: dict[str, Nest], moment: Moment | None = None, numbers: Nest = None
    ) -> dict[str, Nest]:
        """The model's outputs for some rows, with each row's `env_action` and `version`.

        A repeatable run also gives the rows' moment, and their numbers among the run's seats.
        A seat is one agent of one env.
        """
        rows = length(inputs["obs"])
        if moment and (blocks := self._acting.blocks):
            self._use(moment[0])
            outputs = run_passes(blocks.for_acts(numbers), inputs, self._act_at, moment)
        else:
            self._seed_next("act")
            if self.device.type != "cpu" and self._compiled and self._compiled.in_use:
                # A CUDA graph is recorded for each size, so there are only powers of two. One row
                # becomes two, because torch compiles a size of 1 apart.
                size = max(1 << (rows - 1).bit_length(), 2)
                outputs = self._act_padded(inputs, size, np.arange(rows))
            else:
                outputs = self._forward("act", inputs)
        outputs["version"] = np.full(rows, self.version)
        return outputs

    def answer(self, questions: Questions) -> Nest:
        """What a method of the model gives for those rows."""
        name, blocks = questions.method, self._acting.blocks
        if not blocks:
            self._seed_next("answer")
            return map_nest(np.copy, self._forward(name, questions.inputs))
        self._use(questions.version)
        seeded, before = name in self._random_methods, seeds.torch_state(self.device)

        def run(each: Pass, inputs: dict[str, Nest]) -> Nest:
            if seeded:
                seeds.seed_torch(hash(each.key), self.device)
            return self._padded(name, inputs, each.size, each.positions)

        passes = blocks.for_questions(questions.envs, questions.counts, seeded)
        outputs = run_passes(passes, questions.inputs, run)
        if seeded or torch.equal(before, seeds.torch_state(self.device)):
            return outputs
        self._random_methods.add(name)  # It has drawn random numbers, so its passes need seeds.
        return self.answer(questions)

    @torch.no_grad()
    def on_device(self, name: str, inputs: Batch) -> Nest:
        """`act` or another method, on tensors. It gives copies, as a CUDA graph reuses outputs."""
        return map_nest(torch.clone, self._call(name, inputs))

    def tensors(self, inputs: dict[str, Nest]) -> Batch:
        return Batch(upload_together(inputs, self.device))

    def _use(self, version: int) -> None:
        if self._versions and version != self.version:  # With none, the weights are fixed.
            self.load(version, self._versions[version])

    def _seed_next(self, purpose: str) -> None:
        if self._seeds:
            seeds.seed_torch(next(self._seeds[purpose]), self.device)

    def _act_at(self, each: Pass, inputs: dict[str, Nest], moment: Moment) -> dict[str, Nest]:
        """torch is seeded from the block and the moment, so any model draws the same for a row."""
        if self._cold:  # The first call is eager, which rounds and draws differently.
            self._cold = False
            self._act_padded(inputs, each.size, each.positions[:0])
        seeds.seed_torch(hash(each.key + moment[1:]), self.device)
        if each.positions.tolist() == list(range(each.size)):
            return self._forward("act", inputs)
        return self._act_padded(inputs, each.size, each.positions)

    def _act_padded(self, inputs: dict[str, Nest], size: int, positions: np.ndarray) -> Nest:
        whole = {}
        if "env" in inputs:  # A model may keep noise for each env, so padding is none of them.
            self._spare_env = self._spare_env or int(self.model.get_buffer("env_count"))
            whole["env"] = np.full(size, self._spare_env)
            whole["env"][positions] = inputs["env"][: len(positions)]
        return self._padded("act", inputs, size, positions, **whole)

    def _padded(
        self, name: str, inputs: dict[str, Nest], size: int, positions: np.ndarray, **whole: Nest
    ) -> Nest:
        """A pass of `size` rows, with the inputs at `positions`. Only the inputs are uploaded."""
        sources = np.zeros(size, int)
        sources[positions] = np.arange(len(positions))
        if self.device.type == "cpu":  # numpy picks rows in a fraction of torch's time.
            padded = map_nest(lambda x: x.take(sources, 0), inputs)
            return take(self._forward(name, padded | whole), positions)
        return take(self._forward(name, inputs, sources, **whole), positions)

    def _forward(
        self, name: str, inputs: dict[str, Nest], sources: np.ndarray | None = None, **whole: Nest
    ) -> Nest:
        """With `sources`, the pass has those rows of the inputs, and all the rows of `whole`."""
        rows = length(inputs if sources is None else sources)
        with devices.using(self.device, self._acting.precision), torch.inference_mode():
            if sources is None:
                tensors = self.tensors(inputs)
            else:
                sent, index, whole = upload_together((inputs, sources, whole), self.device)
                tensors = Batch(map_nest(lambda x: x.index_select(0, index), sent), **whole)
            outputs = self._call(name, tensors)
            for path, output in leaves(outputs):
                if not isinstance(output, torch.Tensor) or output.shape[:1] != (rows,):
                    shape = getattr(output, "shape", None)
                    found = f"has shape {tuple(shape)}" if shape is not None else "is no tensor"
                    raise ValueError(
                        f"{type(self.model).__name__}.{name} must give one row per observation, "
                        f"but in a pass of {rows} rows its output{path} {found}."
                    )
            outputs = outputs if self.device.type == "cpu" else download(outputs)
            return map_nest(lambda tensor: tensor.numpy(force=True), outputs)

    def _call(self, name: str, inputs: Batch) -> Nest:
        if name == "act":
            return self._act(inputs)
        with computing_in(self._acting.precision):
            return getattr(self.model, name)(inputs)

    def _act_step(self, inputs: Batch) -> dict[str, Nest]:
        """This is what is compiled."""
        with computing_in(self._acting.precision):
            outputs = dict(self.model.act(inputs, self._acting.deterministic))
        if reserved := [name for name in ("env_action", "version") if name in outputs]:
            raise ValueError(
                f"{type(self.model).__name__}.act gives an output named {reserved[0]}, which "
                "asyncrl sets itself. Rename that output."
            )
        outputs["env_action"] = self.model.to_env(outputs["action"])
        return outputs
