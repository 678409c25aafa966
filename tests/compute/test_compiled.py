"""What happens around a graph. These only trace, since generating code would change nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from asyncrl.compute import compiler
from asyncrl.compute.compiled import Compiled

X = torch.ones(3)


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    traced = []
    monkeypatch.setattr(compiler, "compile_graph", lambda graph, *_: traced.append(graph) or graph)
    return traced


class State:
    calls = updates = 0


def test_a_line_that_cannot_be_compiled_runs_every_time_and_is_named_once(capsys):
    state = State()

    def step(x):
        state.calls += 1
        print("call", state.calls)
        return x * state.calls

    compiled = Compiled(step, "The step")
    assert [compiled(X)[0].item() for _ in range(8)] == list(range(1, 9))
    out, err = capsys.readouterr()
    assert out.splitlines() == [f"call {i}" for i in range(1, 9)]
    (message,) = err.splitlines()
    line = step.__code__.co_firstlineno + 2
    assert message.startswith(f"The step runs eagerly when it reaches {__file__}:{line}, `print(")
    assert not compiled.in_use


def test_a_rare_branch_that_cannot_be_compiled_leaves_the_other_calls_compiled(graphs, capsys):
    state = State()

    def step(x):
        if state.updates % 5 == 1:
            print(x.sum())
        return x + 1

    compiled = Compiled(step, "The step")
    for state.updates in range(30):
        assert compiled(X).tolist() == [2] * 3
    out, err = capsys.readouterr()
    assert (out.count("\n"), err.count("\n"), len(graphs), compiled.in_use) == (6, 1, 1, True)


def test_a_function_that_keeps_needing_graphs_goes_back_to_eager(graphs, capsys):
    history = []

    def step(x):
        history.append(x + len(history))
        return sum(history)

    compiled = Compiled(step, "The step")
    assert [compiled(X)[0].item() for _ in range(20)] == [n * (n + 1) / 2 for n in range(1, 21)]
    (message,) = capsys.readouterr().err.splitlines()
    assert "keeps needing new graphs" in message and "history" in message
    assert len(graphs) == 4 and not compiled.in_use


def test_a_float_that_one_step_had_to_fix_can_still_change_in_another(monkeypatch):
    trace, state = torch._dynamo.lookup_backend("aot_eager"), State()
    monkeypatch.setattr(compiler, "compile_graph", lambda graph, inputs, _: trace(graph, inputs))
    fixes = Compiled(lambda x: x.add(x, alpha=state.scale), "A step")
    for state.scale in 0.1, 0.1, 0.2:
        fixes(X)
    follows = Compiled(lambda x: x * state.scale, "Another step")
    for state.scale in (x / 12 for x in range(12)):
        assert follows(X).tolist() == pytest.approx([state.scale] * 3)
    assert follows.in_use


def test_an_exception_is_the_functions_own_and_is_not_blamed_on_compiling(capsys):
    def step(x):
        return x @ torch.ones(3)

    compiled = Compiled(step, "The step")
    assert [compiled(X), compiled(X)] == [3, 3]
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        compiled(torch.ones(4))
    assert not capsys.readouterr().err


def test_a_hook_or_a_patch_that_comes_after_compiling_is_used(monkeypatch):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return x + self.shift()

        def shift(self):
            return 1

    layer = Layer()
    compiled = Compiled(lambda x: layer(x).sum(), "The step", lambda: [layer])
    assert [compiled(X) for _ in range(3)] == [6] * 3 and compiled.in_use
    layer.register_forward_hook(lambda module, inputs, output: -output)
    assert compiled(X) == -6
    monkeypatch.setattr(Layer, "shift", lambda self: 2)
    assert compiled(X) == -9


def test_a_call_that_is_abandoned_while_compiling_has_no_effect(monkeypatch):
    began, abandoned, total = threading.Event(), threading.Event(), torch.zeros(3)

    def slow_backend(graph, *_):
        began.set()
        abandoned.wait()
        return graph

    monkeypatch.setattr(compiler, "compile_graph", slow_backend)
    compiled = Compiled(lambda x: total.add_(x), "The step")
    compiled(X)
    assert not compiled.abandon()
    with ThreadPoolExecutor() as threads:
        call = threads.submit(compiled, X)
        began.wait()
        assert compiled.abandon()
        abandoned.set()
        with pytest.raises(RuntimeError, match="abandoned"):
            call.result()
    assert total.tolist() == [1] * 3


def test_a_failure_of_the_compiler_with_no_text_is_named(monkeypatch, capsys):
    def reorder_loops(*_):
        raise AssertionError

    monkeypatch.setattr(compiler, "compile_graph", reorder_loops)
    compiled = Compiled(lambda x: x + 1, "The step")
    assert [compiled(X).tolist() for _ in range(3)] == [[2] * 3] * 3
    assert capsys.readouterr().err.endswith("compile it: AssertionError in reorder_loops\n")
