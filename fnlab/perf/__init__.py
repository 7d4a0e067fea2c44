"""Measuring speed and memory, and choosing a size by them."""

lazy from fnlab.perf.flops import language_flops as language_flops
lazy from fnlab.perf.hardware import machine as machine, matmul_rate as matmul_rate
lazy from fnlab.perf.isolation import isolated as isolated, memory_limit as memory_limit
lazy from fnlab.perf.loaders import loader_rates as loader_rates
lazy from fnlab.perf.picking import (
    pick as pick,
    plot_sizes as plot_sizes,
    random_documents as random_documents,
)
lazy from fnlab.perf.profiling import profile as profile, time_training as time_training
lazy from fnlab.perf.results import Results as Results
