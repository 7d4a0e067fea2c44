from .iris import Iris as Iris, IrisConfig as IrisConfig
from .iris_pipeline import IrisPipeline as IrisPipeline
