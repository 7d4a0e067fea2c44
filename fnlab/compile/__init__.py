"""`jit`: tracing, stages, rewrites, the kernel cache, CUDA graphs, and the patches to Inductor."""
