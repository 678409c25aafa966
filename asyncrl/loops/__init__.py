"""Sequential env-agent loops, and the actor that runs many of them."""

from asyncrl.loops.agent import Agent
from asyncrl.loops.loop import Loop
from asyncrl.loops.multi_agent_loop import MultiAgentLoop
from asyncrl.loops.vector_loop import VectorLoop

__all__ = ["Agent", "Loop", "MultiAgentLoop", "VectorLoop"]
