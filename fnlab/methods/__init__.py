"""Training methods that take any model."""

lazy from fnlab.methods import (
    deep_supervision as deep_supervision,
    forecasting as forecasting,
    ternary as ternary,
)
lazy from fnlab.methods.distances import (
    kernel_distance as kernel_distance,
    sliced_wasserstein as sliced_wasserstein,
)
lazy from fnlab.methods.flow import (
    flow_matching_loss as flow_matching_loss,
    flow_sample as flow_sample,
)
lazy from fnlab.methods.generation import Generator as Generator, Sampling as Sampling
lazy from fnlab.methods.language import (
    head_losses as head_losses,
    mean_loss as mean_loss,
    nats_per_byte as nats_per_byte,
    token_losses as token_losses,
)
lazy from fnlab.methods.lora import lora_adapters as lora_adapters, with_lora as with_lora
lazy from fnlab.methods.mean_flow import mean_flow_loss as mean_flow_loss
