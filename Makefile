# Each target sets up what it needs, inside this folder: .venv for Python, .tools for programs,
# .peers for other model servers, and .venv-gpu for Python with a GPU.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --no-compile --constraint constraints.txt
PIP_INSTALL := $(BIN)/python $(INSTALL)
# A module is compiled once, when it is first imported. Most of those installed never are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test release-check gpu-check lint bench peers lirpa proto reference clean

demo: .venv/.product
	$(BIN)/guard demo

check: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow and not install" $(ARGS)

test: lint .tools/.programs peers
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/pytest --numprocesses 2 --dist loadfile \
		--no-loadscope-reorder -m "not release" $(ARGS)

# What CI has no time for: the lowest version of each dependency, ResNet-50 and the calibration image.
release-check: .venv/.dev
	CI=true $(BIN)/pytest -m release $(ARGS)

gpu-check: .venv-gpu/.product
	.venv-gpu/bin/python benchmarks/gpu_check.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

BENCHMARKS ?= start_up every_command calibration_cost reading_cost bulk_scoring table_cost tolerances_cost tables_against_exact scorers attack_against_peers clever_against_art scaling \
	forests_against_exact trees_against_veritas large_trees proofs_against_crown examples_on_request \
	without_a_derivative recurrent_cost imagenet_memory audit_cost only_eps predict_cost capture_cost \
	serving_cost serving_stress serving_memory serving_against_revision lone_request image_requests
bench: .venv/.bench peers
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || missed=1; done; exit $$missed

proto: .venv/.dev
	$(BIN)/python proto/compile.py

reference: .venv/.product
	$(BIN)/python docs/reference.py

clean:
	rm -rf .venv .venv-gpu .tools .peers

# ONNX Runtime's two wheels overwrite each other, so each has an environment of its own.
.venv/.product: RUNTIME := cpu
.venv-gpu/.product: RUNTIME := gpu
.venv/.product .venv-gpu/.product: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
		"Python 3.11 or later is needed; run: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) pip
	$(@D)/bin/python $(INSTALL) --editable '.[$(RUNTIME),calibrate]'
	touch $@

.venv/.dev: .venv/.product
	$(PIP_INSTALL) --editable '.[boosters,hf,ray]' --group dev
	touch $@

# adv-lib's attacks need only torch. Of its other requirements, visdom does not build with today's
# setuptools, and PyPI's torchvision does not load beside a CPU build of torch.
.venv/.bench: .venv/.dev
	$(PIP_INSTALL) --group bench
	$(PIP_INSTALL) --no-deps --group bench-no-deps
	touch $@

# Each has an environment of its own, since they cannot share one. Triton is built for Linux only.
PEER_mlserver := mlserver==1.7.1 'uvloop==0.21.*'
PEER_kserve := kserve==0.21.0
PEER_triton := nvidia-pytriton==0.7.0
PEERS := mlserver kserve $(if $(filter Linux,$(shell uname)),triton)
peers: $(foreach name,$(PEERS),.peers/$(name)/.installed)
.peers/%/.installed: | .venv/.dev
	$(PYTHON) -m venv --without-pip .peers/$*
	$(BIN)/uv pip install --quiet --no-cache --python .peers/$* \
		$(PEER_$*) $$(grep ^onnxruntime= constraints.txt)
	touch $@

# grpcurl and docker-compose, from conda-forge. Without them their tests skip, or in CI fail.
CONDA := $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
.tools/.programs: Makefile
ifeq ($(CONDA),)
	@echo "No micromamba, mamba or conda: grpcurl and docker-compose must be on PATH to be tested."
else
	rm -rf .tools
	$(CONDA) create --quiet --yes --prefix "$(CURDIR)/.tools" --override-channels \
		--channel conda-forge grpcurl docker-compose
	touch $@
endif

# For benchmarks/proofs_against_crown.py. Its last release on PyPI needs torch 1.12, and so Python 3.10.
lirpa: | .venv/.dev
	$(or $(CONDA),$(error This needs micromamba, mamba or conda)) create --quiet --yes \
		--prefix "$(CURDIR)/.peers/lirpa" --override-channels --channel conda-forge python=3.10
	$(BIN)/uv pip install --quiet --no-cache --python .peers/lirpa auto_LiRPA==0.3 'numpy<1.24' onnx tqdm 'setuptools<80'
