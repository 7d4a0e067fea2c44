from .agent import Agent as Agent, AgentConfig as AgentConfig
from .arb import Arb as Arb, ArbConfig as ArbConfig
from .iris import Iris as Iris, IrisConfig as IrisConfig
from .iris_pipeline import IrisPipeline as IrisPipeline
from .mrpt import Mrpt as Mrpt, MrptConfig as MrptConfig
from .nova import NovaConfig as NovaConfig, SudokuNova as SudokuNova, TextNova as TextNova
