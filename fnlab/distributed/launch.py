"""What `torchrun` tells a process through its environment. This module loads without torch."""

import os


def launch_name() -> str | None:
    """Return a name for this `torchrun` launch, or `None` outside one.

    All the ranks on a machine get the same name, and keep it when `torchrun` restarts them.
    """
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    if not run_id:
        return None
    return f"pid{os.getppid()}" if run_id == "none" else f"{run_id[:8]}-{os.getppid()}"
