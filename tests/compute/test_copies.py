"""A copy that a compiled step makes is a copy, whatever is then written to it or its original."""

import copy
import random

import pytest
import torch

import asyncrl
from asyncrl.compute import branches
from asyncrl.compute.compiled import Compiled
from tests.batches import fragments, ppo_model

pytestmark = [pytest.mark.slow, pytest.mark.oldest]

VALUES = [
    "{a}.clone()",
    "{a}.T.clone()",
    "{a}.detach().clone().view(4, 4)",
    "{a} * torch.ones(4, 4)",
    "{a} + torch.zeros(4, 4)",
    "torch.stack([{a}]).unbind()[0]",
    "{a} @ {b}",
    "{a}.cumsum(0)",
]
WRITES = [
    "{given}.copy_({a}.clone())",
    "{given}.copy_({a}.T.clone())",
    "{given}.add_({a}.clone())",
    "{given}[0] = {a}[1].clone()",
    "{given}[rows] = {a}[:2].clone()",
    "{given}[1:] = {a}[:-1].clone()",
    "{given}.copy_({a}.flip(0))",
    "{given}.sub_({a}.mean(0))",
]
WRONG_IN_PLAIN_TORCH = [
    "old = z.clone(); z.copy_(x); x.copy_(old); kept = []",
    "x.copy_(y); kept = [x.T.clone()]",
    "x[rows] = x[:2].clone(); kept = [x.clone()]",
    "kept = [x * torch.ones(4, 4)]",
    "x[1:] = x[:-1].clone(); kept = []",
    "x[rows] += y[:2]; x.copy_(x.roll(1, 0)); kept = []",
    "torch._foreach_lerp_([x, y], [y.clone(), x.clone()], 0.3); kept = []",
    "kept = [y.cumsum(0)]; y[0] = x[1]",  # Before torch 2.13.
]


def random_program(generator):
    names, lines = ["x", "y", "z"], []
    for number in range(generator.randint(2, 5)):
        a, b = generator.choices(names, k=2)
        line = generator.choice(VALUES + WRITES)
        if line in VALUES:
            names.append(f"value{number}")
            line = f"{names[-1]} = {line}"
        lines.append(line.format(a=a, b=b, given=generator.choice("xyz")))
    return "; ".join([*lines, f"kept = [{', '.join(names[3:])}]"])


def function_of(program):
    scope = {"torch": torch}
    exec(f"def function(x, y, z, rows): {program}; return kept", scope)
    return scope["function"]


@pytest.mark.parametrize("split", [False, True])
def test_copies_and_writes_in_any_order_give_what_python_gives(split, monkeypatch):
    monkeypatch.setattr(branches, "_LEAST_WORK", 1)
    generator = random.Random(0)
    programs = WRONG_IN_PLAIN_TORCH + [random_program(generator) for _ in range(30)]
    functions, rows = list(map(function_of, programs)), torch.tensor([2, 0])

    def step(inputs):
        return [function(*x, rows) for function, x in zip(functions, inputs, strict=True)]

    def outcome(step):
        torch.manual_seed(0)
        inputs = [[torch.rand(4, 4) for _ in range(3)] for _ in programs]
        tensors = [given + kept for given, kept in zip(inputs, step(inputs), strict=True)]
        for number, tensor in enumerate(x for own in tensors for x in own):
            tensor += number  # Two that share their memory get both numbers.
        return dict(zip(programs, tensors, strict=True))

    compiled = Compiled(step, "The step", branches=split)
    outcome(compiled)  # The first call is eager.
    torch.testing.assert_close(outcome(compiled), outcome(step))
    assert compiled.in_use


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("c = x * torch.ones(4, 4); kept = [c, c[0]]", "a view of that copy"),
        ("x.copy_(y); c = x.T.clone(); kept = [c, c[0]]", "a view of that copy"),
        ("kept = [x * torch.ones(4, 4), z * 2]", "requires gradients"),
        ("c = x * torch.ones(4, 4); kept = [c.clone(), c[0].clone(), (z * 2).detach()]", None),
        ("c = x + y; kept = [c, c[0], c * torch.ones(4, 4)]", None),
    ],
)
def test_a_step_whose_copy_cannot_be_put_back_runs_eagerly_and_says_why(program, cause, capsys):
    function = function_of(program)

    def outcome(step):
        torch.manual_seed(0)
        x, y, z = torch.rand(4, 4), torch.rand(4, 4), torch.rand(4, 4, requires_grad=True)
        tensors = [x, y, *(kept.detach() for kept in step(x, y, z, None))]
        for number, tensor in enumerate(tensors):
            tensor += 2**number
        return tensors

    compiled = Compiled(function, "The step")
    outcome(compiled)
    torch.testing.assert_close(outcome(compiled), outcome(function))
    assert compiled.in_use == (cause is None)
    assert (cause or "") in capsys.readouterr().err


def test_a_copy_is_not_given_the_cached_code_of_a_view():
    """Once torch has simplified them, the two graphs are the same."""
    for kept in "[x + torch.zeros(4, 4), x.detach()]", "[x.detach(), x + torch.zeros(4, 4)]":
        function, x = function_of(f"kept = {kept}"), torch.rand(4, 4)
        compiled = Compiled(function, "The step")
        addresses = [
            [each.data_ptr() == x.data_ptr() for each in compiled(x, None, None, None)]
            for _ in range(2)
        ]
        assert addresses[0] == addresses[1]  # The first call is eager.
        assert compiled.in_use


class KeepsEarlierWeights(asyncrl.PPO):
    def __init__(self, model, *args):
        super().__init__(model, *args)
        self.earlier = copy.deepcopy(model).requires_grad_(False)

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        with torch.no_grad():
            for old, new in zip(self.earlier.parameters(), model.parameters(), strict=True):
                old.copy_(new)
        return loss


def test_a_learner_that_saves_its_weights_before_each_step_gets_the_old_ones():
    earlier = []
    for compile in False, True:
        torch.manual_seed(0)
        learner = KeepsEarlierWeights(ppo_model(), {"minibatch_size": 16, "lr": 0.01}, "cpu")
        learner.accelerate(compile, "float32")
        learner.update(fragments())
        assert learner.compile_status()[0] == compile
        earlier.append(learner.earlier.state_dict())
    torch.testing.assert_close(*earlier, atol=1e-4, rtol=1e-3)
