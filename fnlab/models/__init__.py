"""The models of the built-in systems."""

lazy from fnlab.models.agent import Agent as Agent, AgentConfig as AgentConfig
lazy from fnlab.models.arb import Arb as Arb, ArbConfig as ArbConfig
lazy from fnlab.models.iris import Iris as Iris, IrisConfig as IrisConfig
lazy from fnlab.models.mrpt import Mrpt as Mrpt, MrptConfig as MrptConfig
lazy from fnlab.models.nova import (
    NovaConfig as NovaConfig,
    SudokuNova as SudokuNova,
    TextNova as TextNova,
)
lazy from fnlab.models.pair_nova import PairNova as PairNova
