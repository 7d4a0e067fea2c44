"""A trained agent."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from fnlab.core.functional import functional
from fnlab.models.agent import Agent, AgentConfig
from fnlab.train.text.trained import TextFunctions, TextModel


class AgentModel(TextModel):
    """A trained agent, with the weights of its run's best checkpoint."""

    @cached_property
    def apply(self) -> Callable[..., Any]:
        """The network as a function: `apply(model.params, tokens)` gives the logits."""
        return functional(Agent(AgentConfig(**self.config["model"])).eval())[1]

    def functions(self) -> TextFunctions:
        losses, decode = (partial(self.apply, method=name) for name in ("losses", "decode"))
        return TextFunctions(losses, decode, self.params)
