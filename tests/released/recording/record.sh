#!/bin/sh
# Writes ../fixtures with the released commit's own code: `sh record.sh [SCRIPT...]`, with the virtual environment and
# the programs of `make tools` on PATH. RELEASED may name a checkout of that commit; else it is taken from git.
# The scripts import that checkout's `flash` and `tests`, so their names must not follow this tree's.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
work=/tmp/flash-released  # The only path that the fixtures hold. Nothing reads it later.
mkdir "$work"
trap 'rm -rf "$work"' EXIT
if [ -z "${RELEASED:-}" ]; then
  RELEASED=$work/checkout
  mkdir "$RELEASED"
  git -C "$here/../../.." archive 181e5b5 | tar -xC "$RELEASED"
fi
[ $# -gt 0 ] || set -- docs in_flight real_runs
for script; do
  mkdir "$work/$script"
  (cd "$work/$script" && env -i PATH="$PATH" HOME="$work" PYTHONPATH="$RELEASED" PYTHONDONTWRITEBYTECODE=1 \
    HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 WANDB_MODE=disabled python -P "$here/$script.py" "$here/../fixtures")
done
