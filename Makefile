# Every target sets up what it needs. Pass flags with ARGS: make predict ARGS="--model gpt2 --gpus 8"
PYTHON ?= python3
ARGS ?=

# Predicting needs no torch, so it has a small environment of its own.
RUN := .venv/bin/python
DEV := .venv-dev/bin/python
# Calibrating must measure the torch that you train with, so this one sees the packages of $(PYTHON).
GPU := .venv-torch/bin/python

SWEEP := --model vgg16 --strategy ddp --precision amp --batch-per-gpu 64 --dataset imagenet \
	--gpus 1,2,4,8 --link pcie3,pcie4,nvlink --plot scaling.png

.PHONY: predict sweep calibrate test test-gpu docs traces fit accuracy bench reality-check clean

predict: .venv/ready
	$(RUN) -m emulator predict $(or $(ARGS),--gpus 4 --link nvlink)

sweep: .venv/ready
	$(RUN) -m emulator sweep $(or $(ARGS),$(SWEEP))

calibrate: .venv-torch/ready
	$(GPU) -m emulator calibrate $(ARGS)

test: .venv-dev/ready
	$(DEV) -m ruff check .
	$(DEV) -m ruff format --check .
	$(DEV) -m mypy
	OMP_NUM_THREADS=1 $(DEV) -m pytest -q -n 2 $(ARGS)

test-gpu: .venv-torch/ready
	$(GPU) -m pip install -q pytest hypothesis
	$(GPU) -m pytest -m gpu $(ARGS)

docs: .venv-dev/ready
	OMP_NUM_THREADS=1 $(DEV) -m tools.docs $(ARGS)

traces: .venv-dev/ready
	$(DEV) -m tools.build_traces $(ARGS)

fit: .venv-dev/ready
	$(DEV) -m tools.refit $(ARGS)

accuracy: .venv-dev/ready
	$(DEV) -m benchmarks.accuracy $(ARGS)

bench: .venv/ready .venv-peer/ready
	$(RUN) -m benchmarks.commands $(ARGS)
	$(RUN) -m benchmarks.speed
	$(RUN) -m benchmarks.peer .venv-peer/bin/python

reality-check: .venv-torch/ready
	$(GPU) -m benchmarks.reality_check $(ARGS)

clean:
	rm -rf .venv .venv-dev .venv-torch .venv-peer build *.egg-info

.venv/ready: setup.cfg
	$(PYTHON) -m venv .venv
	$(RUN) -m pip install -q -e .
	$(RUN) -m compileall -q emulator
	touch $@

.venv-dev/ready: setup.cfg
	$(PYTHON) -m venv .venv-dev
	$(DEV) -m pip install -q -e ".[dev,models]"
	touch $@

.venv-peer/ready:
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/python -m pip install -q llm-analysis==0.2.2
	touch $@

# A .pth file, unlike --system-site-packages, also works when $(PYTHON) is itself in a virtual environment.
.venv-torch/ready: setup.cfg
	$(PYTHON) -m venv .venv-torch
	$(PYTHON) -c "import sys; print(*[p for p in sys.path if p.endswith('-packages')], sep='\n')" \
		> "$$($(GPU) -c "import sysconfig; print(sysconfig.get_path('purelib'))")/outer.pth"
	$(GPU) -m pip install -q -e ".[torch]"
	touch $@
