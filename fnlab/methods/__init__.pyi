from . import deep_supervision as deep_supervision, forecasting as forecasting, ternary as ternary
from .flow import flow_matching_loss as flow_matching_loss, flow_sample as flow_sample
from .generation import Generator as Generator, Sampling as Sampling
from .language import (
    head_losses as head_losses,
    mean_loss as mean_loss,
    nats_per_byte as nats_per_byte,
    token_losses as token_losses,
)
from .lora import lora_adapters as lora_adapters, with_lora as with_lora
