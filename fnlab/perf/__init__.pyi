from .flops import language_flops as language_flops
from .isolation import isolated as isolated, memory_limit as memory_limit
from .loaders import loader_rates as loader_rates
from .machine import machine as machine, matmul_rate as matmul_rate
from .picking import pick as pick, plot_sizes as plot_sizes, random_documents as random_documents
from .profiling import profile as profile, time_training as time_training
from .results import Results as Results
