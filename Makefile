# Each target builds .venv on first use. LOCK=cpu or LOCK=gpu overrides the choice of libraries.
ifndef LOCK
LOCK := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU ' && echo gpu || echo cpu)
endif
# The GPU lock is for the Python that it was measured with.
PYTHON ?= $(if $(filter gpu,$(LOCK)),python3.12,python3)
BIN := .venv/bin
INSTALLED := .venv/installed-$(LOCK)

.PHONY: install tools demo test slow network families lint learn simulate images macos bench reference lock

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements/$(LOCK).txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Flash needs Python 3.11 or later, and 3.12 on a GPU. Name one with: make PYTHON=..."; exit 1; }
	@echo "Installing the $(LOCK) libraries into .venv. This takes a few minutes, once."
	@$(PYTHON) -m venv .venv
	@rm -f .venv/installed-*
	@$(BIN)/python -m pip install --quiet -r requirements/$(LOCK).txt
	@$(BIN)/python -m pip install --quiet --no-deps --editable .
	@touch $@
	@echo "Installed. To use the flash command: source .venv/bin/activate"

# Programs that some tests start, and are skipped without.
TOOLS := kubernetes-server=1.34 etcd docker-compose postgresql=18 minio-server jq nginx
tools: .tools/bin/nginx .tools/llama.cpp/bin/llama-server .tools/ollama/bin/ollama
	@# conda-forge has no Chromium.
	@command -v chromium > /dev/null || { [ "$$(id -u)" = 0 ] && apt-get update -qq && \
		apt-get install -qq --yes --no-install-recommends chromium fonts-dejavu-core > /dev/null; } || \
		echo "The dashboard's tests need Chromium: install your system's, or run: $(BIN)/playwright install chromium"

.tools/bin/nginx:
	@command -v micromamba > /dev/null || { echo "make tools needs micromamba, to install from conda-forge: $(TOOLS)"; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools --channel conda-forge $(TOOLS)

.tools/openssh/bin/sshd: | .tools/bin/nginx
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/openssh --channel conda-forge openssh

.tools/uv/bin/uv: | .tools/bin/nginx
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/uv --channel conda-forge uv

# A prefix of its own keeps MKL and its pins from the others. Later builds lack the converter.
.tools/llama.cpp/bin/llama-server: | .tools/bin/nginx
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/llama.cpp --channel conda-forge 'llama.cpp=8646=cpu*'

# Beside llama.cpp it would load that one's libggml, and crash on every model.
.tools/ollama/bin/ollama: | .tools/bin/nginx
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/ollama --channel conda-forge 'ollama=0.24=cpu*'

demo: install
	$(BIN)/flash train examples/sft/spec.toml

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Most of the time goes into starting processes and waiting for them, so three workers of one thread fill two cores.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadfile

# Tests that take long, such as the chaos test and the images' installation.
slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 -m slow

# Real runs over sshd and across network namespaces. They need root.
network: install .tools/openssh/bin/sshd
	@command -v nft > /dev/null || { echo "make network needs nft: install your system's nftables"; exit 1; }
	OMP_NUM_THREADS=1 $(BIN)/pytest -m network

# Real runs of the model families that the two above leave out. One at a time, since one can take 13 GB.
families: install
	$(BIN)/pytest -m families

# Long runs that show a real model learning.
learn: install
	$(BIN)/pytest -m learning -s

# How often the verdict errs, over simulated runs.
simulate: install
	$(BIN)/pytest -m simulation -s tests/train/test_verdict_simulation.py

# Both images, and a run through them. As root, with 30 GB of disk. BASE names a base image; otherwise one is made.
images: install
	sh images/build.sh $(BASE)
	$(BIN)/pytest -m images -s tests/e2e/test_built_images.py

# The plain install: its wheels for macOS, and its commands and tests with what is Linux's alone hidden. As root.
PLAIN_INSTALL_TESTS := tests/cli tests/client tests/plan tests/server tests/spec tests/providers/test_clouds*.py
macos: install .tools/openssh/bin/sshd .tools/uv/bin/uv
	$(BIN)/pytest -m macos tests/e2e/test_macos.py
	PYTHONPATH=$(CURDIR)/tests/support/macos OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadfile $(PLAIN_INSTALL_TESTS)

bench: install
	$(BIN)/python -m benchmarks

# docs/reference/spec.md and docs/reference/commands.md, from the code.
reference: install
	$(BIN)/python -m reference

# Needs uv. Versions already in a lock are kept wherever they still fit.
COMPILE := uv pip compile pyproject.toml --quiet --no-annotate --custom-compile-command "make lock"
EXTRAS := --extra dev --extra gguf
ON_GPU := --python-version 3.12 --python-platform x86_64-manylinux_2_35
PINS := flash/worker/image/pins.txt
lock:
	$(COMPILE) $(EXTRAS) --extra clients --extra kubernetes --extra postgres --extra s3 --extra train --universal --python-version 3.11 -o requirements/cpu.txt
	$(COMPILE) $(EXTRAS) --extra gpu --extra bench $(ON_GPU) -o requirements/gpu.txt
	@# Without torch's CUDA packages, pip can take a CPU build of it wherever one is on offer.
	grep -vE '^(nvidia-|cuda-)' requirements/cpu.txt > requirements/cpu.new && mv requirements/cpu.new requirements/cpu.txt
	@# What a worker adds to vLLM's image: the GPU lock's versions of Flash's own libraries, without torch.
	printf 'trl\nwandb\n' | $(COMPILE) - --extra train $(ON_GPU) -c requirements/gpu.txt --excludes requirements/server-only.txt -o $(PINS)
	grep -vE '^(nvidia-|cuda-|triton=|torch=)' $(PINS) > $(PINS).new && mv $(PINS).new $(PINS)
