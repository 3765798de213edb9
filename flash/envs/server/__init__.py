"""What runs inside an environment's process. It needs only the standard library: `pip` may have replaced the rest."""

OUT_OF_MEMORY_STATUS = 86
