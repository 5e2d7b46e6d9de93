# Every target but check-gpu sets up what it needs. PYTHON must be 3.11 or newer for the pinned versions.
PYTHON ?= python3
VENV ?= .venv
UPSTREAM ?= .venv-upstream
OUT ?= work_dirs/demo-$(shell date +%Y%m%d-%H%M%S)
PIP = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt
# The official scorer, which a test compares with. Its other dependencies are for its viewers.
REFERENCE = cityscapesscripts pyquaternion
PYTEST = OMP_NUM_THREADS=1 $(1)/bin/python -m pytest --quiet --numprocesses=2 --dist=loadfile
GPU_PYTHON ?= $(firstword $(wildcard $(VENV)/bin/python) $(PYTHON))
# Stops make with the message $(2) unless the Python code $(1) runs.
REQUIRE = $(if $(shell $(GPU_PYTHON) -c '$(1)' >/dev/null 2>&1 && echo yes),,$(error $(2)))

.PHONY: demo test test-slow test-upstream check-gpu

demo: $(VENV)/.demo
	$(VENV)/bin/mmseg-osuda demo --out $(OUT)

test: $(VENV)/.test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache
	$(call PYTEST,$(VENV))

# The tests that take long, among them every model family and the real encoder, which is downloaded.
# Then training as on a CPU with no AVX-512.
test-slow: $(VENV)/.test
	$(call PYTEST,$(VENV)) -m slow
	ONEDNN_MAX_CPU_ISA=AVX2 $(call PYTEST,$(VENV)) tests/models/layers tests/engine/test_adaptation.py tests/apis/test_adapt.py

# All the tests on MMSegmentation 1.2.2 with a compiled mmcv, where more model families run. Needs micromamba.
test-upstream: $(UPSTREAM)/.test
	$(call PYTEST,$(UPSTREAM)) -m ''

# It installs and downloads nothing, so that it runs with no network, and on whichever torch suits the card.
check-gpu: export HF_HUB_OFFLINE = 1
check-gpu:
	$(call REQUIRE,import torch; assert torch.cuda.is_available(),$(GPU_PYTHON) finds no CUDA device. Set GPU_PYTHON to a Python whose torch does)
	$(call REQUIRE,import pytest,$(GPU_PYTHON) has no pytest. Install it there)
	$(GPU_PYTHON) -m pytest --quiet tests/devices/test_cuda.py
	$(GPU_PYTHON) benchmarks/gpu.py

$(VENV)/.demo: Makefile pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.[mmseg]'
	$(VENV)/bin/python -c 'import cv2' 2>/dev/null || $(PIP) --force-reinstall --no-deps opencv-contrib-python-headless
	touch $@

$(VENV)/.test: $(VENV)/.demo
	$(PIP) --editable '.[test]' ruff mypy import-linter transformers
	$(PIP) --no-deps $(REFERENCE)
	touch $@

$(UPSTREAM)/.test: Makefile pyproject.toml setup.py
	rm -rf $(UPSTREAM)
	micromamba create --quiet --yes --prefix $(abspath $(UPSTREAM)) --channel conda-forge python=3.10 \
	    'mmcv=2.1.0=cpu*' 'pytorch=2.1.*=cpu*' mmengine=0.10.7 'numpy<2' 'setuptools<81' pip \
	    scipy prettytable matplotlib-base ftfy regex 'torchvision=0.16.*=cpu*'
	$(UPSTREAM)/bin/python -m pip install --quiet --no-deps mmsegmentation==1.2.2 'opencv-python-headless<4.12' $(REFERENCE)
	$(UPSTREAM)/bin/python -m pip install --quiet 'numpy<2' mmdet==3.3.0 mmpretrain==1.2.0
	$(UPSTREAM)/bin/python -m pip install --quiet 'numpy<2' --editable '.[test]'
	touch $@
