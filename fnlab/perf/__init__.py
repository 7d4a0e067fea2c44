"""Measuring speed and memory."""

lazy from fnlab.perf.hardware import machine as machine, matmul_rate as matmul_rate
lazy from fnlab.perf.isolation import isolated as isolated, memory_limit as memory_limit
lazy from fnlab.perf.loaders import loader_rates as loader_rates
lazy from fnlab.perf.profiling import profile as profile, time_training as time_training
lazy from fnlab.perf.results import Results as Results
