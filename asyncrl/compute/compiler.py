"""Sets up `torch.compile` for `Compiled`, and turns its failures into short reasons."""

import contextlib
import logging
import re
import sysconfig
import traceback
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import fx

from asyncrl.compute import cache
from asyncrl.compute.backend import compile_graph
from asyncrl.compute.branches import compile_in_branches
from asyncrl.compute.copies import CopyAtRisk, refuse_outputs_with_gradients
from asyncrl.compute.cuda_graphs import CudaGraphs, mark_changed_state_static
from asyncrl.internals import InvalidCxxCompiler, dynamo, forget_fixed_floats

_DYNAMO = {
    "trace_autograd_ops": True,  # The backward pass is part of the graph.
    "skip_nnmodule_hook_guards": False,  # A hook that is added later must fire.
    "trace_numpy": False,  # It would draw numpy's random numbers from torch's generator.
    "recompile_limit": 64,  # `Compiled` has a lower one of its own.
}
_CHANGING = r".*\.updates$"
"""Values that are symbols from the start, which spares a graph for only their first values."""
_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]


class Refusal(Exception):
    """Compiling failed before any of the function ran. The message continues "... runs eagerly"."""

    def __init__(self, message: str, final: bool) -> None:
        super().__init__(message)
        self.final = final
        """Whether another try would fail too."""


def _entry(function: Callable[..., object], args: tuple[object, ...]) -> tuple[object, ...]:
    """Call `function` if this is compiled. As plain Python it gives (), which means "no graph"."""
    return (function(*args),) if torch.compiler.is_compiling() else ()


class Compiler:
    """The graphs of one function. A result comes in a tuple, which is empty if there is none."""

    def __init__(
        self,
        function: Callable[..., object],
        before_running: Callable[[], None],
        cuda_graphs: CudaGraphs,
        branches: bool,
    ) -> None:
        """`before_running` is called when a graph has been compiled, and has not yet run."""

        def backend(graph: fx.GraphModule, inputs: list[object]) -> Callable[..., object]:
            refuse_outputs_with_gradients(graph.graph)
            mark_changed_state_static(graph)
            recorded = cuda_graphs.can_record(graph, inputs)
            if branches:
                compiled = compile_in_branches(
                    graph, inputs, lambda g, x: compile_graph(g, x, False)
                )
            else:
                compiled = compile_graph(graph, inputs, recorded)
            before_running()
            return cuda_graphs.replaying(compiled, inputs) if recorded else compiled

        # Compiled, this path of nn.TransformerEncoderLayer has other strides than it declares.
        torch.backends.mha.set_fastpath_enabled(False)
        self._function = function
        # Graphs belong to a code object, so each function gets a copy.
        code = _entry.__code__.replace(co_name=f"entry_{id(self)}")
        entry = types.FunctionType(code, _entry.__globals__)
        self._build = torch.compile(entry, fullgraph=True, backend=backend)
        self._reuse = dynamo.run(entry)

    def reuse(self, args: tuple[object, ...]) -> tuple[object, ...]:
        """Run a graph whose guards hold, if there is one."""
        return self._reuse(self._function, args)

    def build(self, args: tuple[object, ...], too_many: bool) -> tuple[object, ...]:
        """Compile a graph and run it. With `too_many`, only find out why one is needed."""
        forget_fixed_floats()  # torch knows them by number, and would fix others in this graph.
        try:
            with (
                _quietly(),
                dynamo.config.patch(_DYNAMO | {"error_on_recompile": too_many}),
                torch.compiler.config.patch(dynamic_sources=_CHANGING),  # type: ignore[attr-defined]
            ):
                return self._build_despite_damage(args)
        except dynamo.exc.RecompileError as error:
            changed = re.search(r"- \d+/\d+: (.*)", str(error))
            cause = re.sub(r"\s+", " ", changed[1] if changed else str(error))[:300]
            raise Refusal(f"because it keeps needing new graphs: {cause}", final=True) from None
        except dynamo.exc.BackendCompilerFailed as error:
            if isinstance(error.inner_exception, CopyAtRisk):
                raise Refusal(f"because {error.inner_exception}", final=False) from None
            if isinstance(error.inner_exception, InvalidCxxCompiler):
                cause = "there is no C++ compiler. For speed, install g++."
            else:
                cause = f"torch failed to compile it: {_first_line(error.inner_exception)}"
            raise Refusal(f"because {cause}", final=True) from None
        except dynamo.exc.TorchDynamoException as error:
            message = f"{_place(error)}, which torch cannot compile: {_first_line(error)}"
            raise Refusal(message, final=False) from None
        except Exception as error:  # Part of the step may have run, so it cannot be run again.
            error.add_note("A newly compiled step raised this. Try compile=false.")
            raise

    def _build_despite_damage(self, args: tuple[object, ...]) -> tuple[object, ...]:
        """A damaged file in the cache may cause a failure, so try again without the cache."""
        cache.remove_truncated_libraries()
        try:
            return self._build(self._function, args)
        except dynamo.exc.BackendCompilerFailed as error:
            if isinstance(error.inner_exception, InvalidCxxCompiler | CopyAtRisk):
                raise
            failure = str(error)
        with cache.bypassed(failure):
            return self._build(self._function, args)


def _place(error: Exception) -> str:
    """Say where torch gave up: at the innermost line of the user's code, or else of any code."""
    frames = list(getattr(error, "real_stack", None) or ())
    own = [x for x in frames if _is_the_users(Path(x.filename))]
    if not (frame := next(reversed(own or frames), None)):
        return "in a step"
    return f"when it reaches {frame.filename}:{frame.lineno}, `{frame.line}`"


def _is_the_users(file: Path) -> bool:
    standard = (
        file.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in file.parts
    )
    return not (standard or any(map(file.is_relative_to, _LIBRARIES)))


def _first_line(error: BaseException) -> str:
    """An error with no text, such as a failed assertion, is described by its type and place."""
    if text := str(error).strip():
        return text.partition("\n")[0][:200]
    frames = traceback.extract_tb(error.__traceback__)
    return type(error).__name__ + (f" in {frames[-1].name}" if frames else "")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence torch, which would log pages about what a `Refusal` says in one line."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.ERROR))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch\.")
            yield
    finally:
        logging.disable(before)
