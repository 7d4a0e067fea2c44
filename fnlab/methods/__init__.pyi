from .flow import flow_matching_loss as flow_matching_loss, flow_sample as flow_sample
