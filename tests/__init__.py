import os
from pathlib import Path

# Without a GPU, Triton interprets its kernels. It reads this when first imported, which PEFT does early.
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("TRITON_INTERPRET", "1")
