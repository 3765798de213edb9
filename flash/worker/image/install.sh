#!/bin/sh
# install.sh PREFIX PINS [FLASH]
#
# Installs the libraries listed in PINS into PREFIX, then FLASH (a wheel or a checkout) and bin/flash-worker-start.
# PREFIX is a virtual environment laid over python3's own libraries, which are used where they fit and never changed.
set -eu
usage="usage: install.sh PREFIX PINS [FLASH]"
prefix=${1:?$usage} pins=${2:?$usage} flash=${3:-}
python=$prefix/bin/python

# Not --system-site-packages, which misses the libraries of a python3 that is itself in a virtual environment.
if [ ! -e "$python" ]; then
    python3 -m venv --without-pip "$prefix"
    python3 -c 'import site; print(*(f"import site; site.addsitedir({d!r})" for d in site.getsitepackages()), sep="\n")' \
        > "$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/image.pth"
fi

pip_install() {
    "$python" -P -m pip install --quiet --no-input --no-cache-dir --disable-pip-version-check "$@"
}

pip_install --requirement "$pins"
[ -n "$flash" ] || exit 0
pip_install --no-deps --ignore-installed "$flash"

modules="flash.worker.attempt, flash.train.loop"
[ "${FLASH_DEVICE:-cuda}" = cpu ] || modules="$modules, vllm, wandb"
"$python" -P -c "import $modules"

# Last, so that it exists only where the installation is whole.
install -m 755 "$(dirname "$0")/flash-worker-start" "$prefix/bin/"
