"""The msgpack format of checkpoints and exports."""

lazy from fnlab.checkpoint.files import (
    CheckpointError as CheckpointError,
    load as load,
    save as save,
)
