"""What `torchrun` tells a process through its environment. This module loads without torch."""

import os


def launch_name() -> str | None:
    """Under `torchrun`, a name that a machine's ranks share, and that their restarts keep."""
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    return run_id and (f"pid{os.getppid()}" if run_id == "none" else f"{run_id[:8]}-{os.getppid()}")
