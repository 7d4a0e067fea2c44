"""The agent, a small language model, as a system."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnlab.train.agent.options import AgentOptions, ExportAgent
from fnlab.train.system import System
from fnlab.train.text.options import EvaluateText, SampleText
lazy from fnlab.loop.jobs import Job
lazy from fnlab.train.agent.pretrained.locating import with_pretrained
lazy from fnlab.train.agent.pretrained.trained import TunedModel
lazy from fnlab.train.agent.pretrained.training import tuning_job
lazy from fnlab.train.agent.trained import AgentModel
lazy from fnlab.train.agent.training import agent_job
lazy from fnlab.train.configs import read_config
lazy from fnlab.train.text.in_memory import write_text


class AgentSystem(System[AgentOptions]):
    """Train a small language model, or fine-tune a pretrained one."""

    name = "agent"
    options = AgentOptions
    commands = frozendict(evaluate=EvaluateText, sample=SampleText, export=ExportAgent)

    def interpret(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return with_pretrained(given)

    def job(self, options: AgentOptions) -> Job:
        return tuning_job(options) if options.pretrained else agent_job(options)

    def load(self, path: Path, device: str) -> AgentModel | TunedModel:
        kind = TunedModel if read_config(path).get("pretrained") else AgentModel
        return kind(path, device)

    def write_data(self, data: Any, folder: Path) -> Path:
        return write_text(data, folder)


SYSTEM = AgentSystem()
