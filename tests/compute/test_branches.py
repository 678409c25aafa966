"""A step that is split into branches does what the whole step does."""

import threading
import types
from concurrent.futures import Future

import pytest
import torch
from torch import nn

import asyncrl
from asyncrl import cpu
from asyncrl.compute import branches, compiler
from asyncrl.compute.compiled import Compiled
from tests.batches import learner_and_batches

pytestmark = pytest.mark.slow


@pytest.fixture
def parts(monkeypatch):
    """Each graph that is given to the compiler. Steps of any size are split."""
    graphs, compile_graph = [], compiler.compile_graph
    monkeypatch.setattr(branches, "_LEAST_WORK", 1)
    monkeypatch.setattr(
        compiler,
        "compile_graph",
        lambda graph, *x: graphs.append(graph) or compile_graph(graph, *x),
    )
    return graphs


@pytest.fixture
def uncompiled(monkeypatch):
    """The parts run as they are, without generating code, which leaves time for more cases."""
    trace = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(compiler, "compile_graph", lambda graph, inputs, _: trace(graph, inputs))


def trained(algorithm, compile):
    torch.manual_seed(0)
    learner, batch_for = learner_and_batches(algorithm)
    learner.accelerate(compile, "float32", branches=True)
    metrics = []
    for seed in range(5):
        metrics.append(learner.update(batch_for(seed)))
    assert learner.compile_status()[0] == compile
    return learner.state_dict(), metrics, learner.take_priorities()


def check_same_training(algorithm):
    torch.testing.assert_close(
        *(trained(algorithm, x) for x in (False, True)), atol=1e-4, rtol=1e-3
    )


class Clipped(asyncrl.SAC):
    """Every parameter's step then depends on both branches."""

    def __init__(self, *args):
        super().__init__(*args)
        self.config.max_grad_norm = 0.1


@pytest.mark.oldest
def test_sac_is_split_and_trains_the_same_when_compiled(parts):
    check_same_training(asyncrl.SAC)
    assert len(parts) == 6  # The target moves in every other step, which makes two graphs.


@pytest.mark.parametrize(
    ("algorithm", "is_split"),
    [
        *((getattr(asyncrl, x), True) for x in ("DDPG", "TD3", "TQC")),
        (Clipped, True),
        *((getattr(asyncrl, x), False) for x in ("DQN", "REDQ", "CrossQ", "XQC")),
    ],
)
def test_each_off_policy_algorithm_trains_the_same(uncompiled, parts, algorithm, is_split):
    check_same_training(algorithm)
    assert any("aten.copy_" in x.code for x in parts) == is_split


class NeverBegins:
    """A helper whose core is always taken."""

    def __init__(self, *args):
        pass

    def submit(self, *args):
        return Future()


def test_the_weights_are_the_same_whichever_thread_runs_a_branch(uncompiled, parts, monkeypatch):
    helped = trained(asyncrl.SAC, True)
    monkeypatch.setattr(branches, "ThreadPoolExecutor", NeverBegins)
    torch.testing.assert_close(trained(asyncrl.SAC, True), helped, atol=0, rtol=0)


def two_products(effect):
    """A compiled step, its inputs, and its results after three calls both compiled and not."""

    def step(first, second, total):
        left, right = first @ first, second @ second @ first
        return effect(left, right, first, second, total)

    results = []
    for function in step, (compiled := Compiled(step, "The step", branches=True)):
        torch.manual_seed(0)
        inputs = [torch.rand(4, 4) / 4 for _ in range(3)]
        results.append(([function(*inputs).clone() for _ in range(3)], inputs))
    assert compiled.in_use
    torch.testing.assert_close(*results)
    return compiled, inputs


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("effect", "count"),
    [
        pytest.param(lambda a, b, x, y, total: total.add_(a) + b, 3, id="a write in a branch"),
        pytest.param(lambda a, b, x, y, total: x.add_(a) + b, 3, id="of what the other reads"),
        pytest.param(
            lambda a, b, x, y, total: (a + b) * total + total.add_(a),
            3,
            id="of what the join reads",
        ),
        pytest.param(
            lambda a, b, *_: torch.rand_like(b) * b - torch.rand_like(a) * a, 3, id="draws"
        ),
        pytest.param(
            lambda a, b, *_: a + b * [torch.rand_like(a), torch.rand_like(b)][1],
            3,
            id="an unused draw",
        ),
        pytest.param(lambda a, b, *_: nn.functional.dropout(a) + b, 1, id="dropout"),
        pytest.param(lambda a, b, *_: torch.rand_like(a.T) + b, 1, id="a transposed draw"),
        pytest.param(lambda a, b, *_: a @ b, 1, id="a product of both"),
    ],
)
def test_writes_and_draws_keep_their_order(parts, effect, count):
    two_products(effect)
    assert len(parts) == count


def test_a_draw_in_another_layout_leaves_the_step_whole(uncompiled, parts):
    def noisy(left, right, *_):
        noise = torch.rand_like(left.view(1, 4, 2, 2), memory_format=torch.channels_last)
        return right + noise.flatten(2)

    two_products(noisy)
    assert len(parts) == 1


def test_an_assertion_is_not_lost(uncompiled, parts):
    def checked(left, right, *_):
        torch._assert_async(left.sum() < 100, "too large")
        return left + right

    compiled, inputs = two_products(checked)
    with pytest.raises(RuntimeError, match="too large"):
        compiled(inputs[0] + 100, *inputs[1:])


@pytest.mark.oldest
def test_a_float_that_changes_needs_only_one_more_graph(parts):
    state = types.SimpleNamespace()

    def step(x, y):
        return x @ x * state.progress + y @ y

    compiled, (x, y) = Compiled(step, "The step", branches=True), torch.rand(2, 4, 4)
    for number in range(12):
        state.progress = number / 12
        torch.testing.assert_close(compiled(x, y), step(x, y))
    assert compiled.in_use and len(parts) == 2 * 3


def test_a_step_whose_sizes_change_is_left_whole(uncompiled, parts):
    compiled = Compiled(lambda x, y: x @ x.T + y @ y.T, "The step", branches=True)
    for rows in 2, 2, 3, 4:
        x, y = torch.rand(2, rows, 5)
        torch.testing.assert_close(compiled(x, y), x @ x.T + y @ y.T)
    assert len(parts) == 3 + 1


def test_both_branches_run_at_once_and_the_join_gets_the_strides_that_it_expects(monkeypatch):
    meeting, strides = threading.Barrier(2, timeout=60), []

    def compile_graph(graph, *_):
        def branch(*inputs):
            meeting.wait()
            return [x.T.contiguous().T for x in graph(*inputs)]

        def join(*inputs):
            strides.extend(x.stride() for x in inputs)
            return graph(*inputs)

        return branch if "aten.mm" in graph.code else join

    monkeypatch.setattr(branches, "_LEAST_WORK", 1)
    monkeypatch.setattr(compiler, "compile_graph", compile_graph)
    two_products(lambda left, right, *_: left + right)
    assert set(strides) == {(4, 1)}


def test_a_run_on_two_cores_splits_its_step_and_repeats(replay_train, monkeypatch):
    made, branched = [], branches._Branched
    monkeypatch.setattr(branches, "_Branched", lambda *x: made.append(branched(*x)) or made[-1])
    monkeypatch.setattr(cpu, "cores", lambda: 2)
    settings = {"env": {"id": "Pendulum-v1"}, "model": {"hidden": [256, 256]}, "compile": True}
    runs = [replay_train("sac", algo={"batch_size": 256}, **settings) for _ in range(2)]
    assert len(made) == 2 and runs[0].summary["compiled"]
    assert runs[0].summary["weights_digest"] == runs[1].summary["weights_digest"]
