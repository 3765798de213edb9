"""A stand-in for `nvidia-smi`."""

import os
import shlex

H100 = ("NVIDIA H100 80GB HBM3", 81559)
RTX = ("NVIDIA GeForce RTX 4090", 24564)


def uuid(index):
    return f"GPU-{index:x}{'a' * 7}-0000-1111-2222-333333333333"


def write_nvidia_smi(folder, *cards, driver="580.105.08"):
    """Each GPU is its name and MiB. Returns a PATH on which the program comes first."""
    rows = [f"{index}, {uuid(index)}, {mib}, {driver}, [N/A], {name}" for index, (name, mib) in enumerate(cards)]
    listing = [f"GPU {index}: {name} (UUID: {uuid(index)})" for index, (name, _) in enumerate(cards)]
    return write_answers(folder, "\n".join(rows), "\n".join(listing))


def write_answers(folder, query, listing="", status=0):
    program = folder / "bin" / "nvidia-smi"
    program.parent.mkdir(parents=True, exist_ok=True)
    answer = f'if [ "$1" = -L ]; then echo {shlex.quote(listing)}; else echo {shlex.quote(query)}; fi'
    program.write_text(f"#!/bin/sh\n{answer}\nexit {status}\n")
    program.chmod(0o755)
    return f"{program.parent}{os.pathsep}{os.environ['PATH']}"
