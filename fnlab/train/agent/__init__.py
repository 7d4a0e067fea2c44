"""The agent, a small language model, as a system."""

from pathlib import Path
from typing import Any

from fnlab.train.agent.options import AgentOptions
from fnlab.train.system import System
from fnlab.train.text.options import EvaluateText, SampleText
lazy from fnlab.loop.jobs import Job
lazy from fnlab.train.agent.trained import AgentModel
lazy from fnlab.train.agent.training import agent_job
lazy from fnlab.train.text.in_memory import write_text


class AgentSystem(System[AgentOptions]):
    """Train, score and sample a small language model."""

    name = "agent"
    options = AgentOptions
    commands = frozendict(evaluate=EvaluateText, sample=SampleText)

    def job(self, options: AgentOptions) -> Job:
        return agent_job(options)

    def load(self, path: Path, device: str) -> AgentModel:
        return AgentModel(path, device)

    def write_data(self, data: Any, folder: Path) -> Path:
        return write_text(data, folder)


SYSTEM = AgentSystem()
