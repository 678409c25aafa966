"""What a CUDA graph needs of a step, as far as a build of torch for the CPU can show it."""

import contextlib

import pytest
import torch
from torch._inductor.compile_fx import compile_fx

import asyncrl
from asyncrl.compute import compiler
from asyncrl.compute.compiled import Compiled
from asyncrl.compute.cuda_graphs import objection_to_recording
from tests.batches import learner_and_batches
from tests.compute.cases import CASES, train_case


class Seen(Exception):
    pass


@pytest.fixture
def graphs(monkeypatch):
    """For each graph, its changed inputs, those of them that are not static, and any objection."""
    found = []

    def backend(graph, inputs, recorded):
        objection = objection_to_recording(graph)

        def look(lowered, _, static_input_idxs, **options):
            placeholders = lowered.graph.find_nodes(op="placeholder")
            copies = lowered.graph.find_nodes(
                op="call_function", target=torch.ops.aten.copy_.default
            )
            changed = {placeholders.index(copy.args[0]) for copy in copies}
            found.append((len(changed), changed - set(static_input_idxs), objection))
            raise Seen

        with contextlib.suppress(Seen), torch._functorch.config.patch(enable_autograd_cache=False):
            compile_fx(graph, inputs, inner_compile=look)
        return graph

    monkeypatch.setattr(compiler, "compile_graph", backend)
    return found


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "sac")) for x in CASES]
)
def test_each_input_that_a_step_changes_is_static(name, graphs, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    summary = train_case(CASES[name], tmp_path / "run", compile=True).summary
    assert (summary["compiled"], summary["cuda_graphs"]) == (True, False)
    assert max(changed for changed, *_ in graphs) > 6
    assert all(verdict == [set(), None] for _, *verdict in graphs), graphs


def test_a_tensor_that_a_users_learner_changes_is_static_too(graphs):
    class Averages(asyncrl.PPO):
        def loss(self, model, batch):
            self.average.lerp_(batch.reward.mean(), 0.1)
            return super().loss(model, batch)

    learner, batch_for = learner_and_batches(Averages)
    learner.average = torch.zeros(())
    learner.accelerate()
    learner.update(batch_for(0))
    assert [verdict for _, *verdict in graphs] == [[set(), None]]


class State:
    updates = 0


@pytest.mark.parametrize(
    ("step", "objection"),
    [
        (lambda x, state: x * ((state.updates % 2 == 0 and 2) or 3), ""),
        (lambda x, state: x * state.updates, "it computes with a counter"),
        (lambda x, state: x.add_(1), "it changes its batch in place"),
    ],
)
def test_a_step_that_can_have_no_graph_has_a_reason(monkeypatch, step, objection):
    objections, state = [], State()

    def backend(graph, *_):
        objections.append(objection_to_recording(graph))
        return graph

    monkeypatch.setattr(compiler, "compile_graph", backend)
    compiled = Compiled(step, "The step")
    for state.updates in range(2, 9):
        compiled(torch.ones(state.updates + 20), state)
    assert (objections[-1] or "").partition(".")[0] == objection
