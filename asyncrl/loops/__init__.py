"""The sequential env-agent loops and the callbacks that users override."""

from asyncrl.loops.agent import Agent
from asyncrl.loops.loop import Loop
from asyncrl.loops.multi_agent_loop import MultiAgentLoop
from asyncrl.loops.transcript import Transcript
from asyncrl.loops.vector_loop import VectorLoop

__all__ = ["Agent", "Loop", "MultiAgentLoop", "Transcript", "VectorLoop"]
