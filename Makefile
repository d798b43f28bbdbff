PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
ENGINE_VENV ?= .venv
ENGINES = vllm sglang
BIN = $(VENV)/bin
PARALLEL = --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
# What leans on the private APIs of torch and Triton, or on what their compilers make.
VERSION_BOUND = $(addprefix tests/gpu/test_,compiler_traps.py cuda_module.py gluon_stand_in.py \
	gpu_compiles.py gpu_results.py conv_gpu_results.py fused_results.py launch_path.py \
	arranged_code.py arranged_results.py opening_code.py ragged_code.py ragged_results.py) \
	tests/freshness/test_gpu_fingerprints.py tests/autotune/test_graph_timing.py tests/runtime \
	tests/own_kernels/test_compiled_kernels.py $(addprefix tests/cpu/test_,native_calls.py huge_pages.py)

# For `make gpu`. GPU_PYTHON names a Python that has the dependencies, and then no venv is built.
GPU_PYTHON =
DEVICE = cuda:0
RESULTS = gpu_results
MINUTES =
STAGES =
MOE_TIMES =
ROUNDS =

# Modules are compiled as they are first used, and the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo gpu gpu-code test lint test-oldest test-engines

demo: $(VENV)/.installed
	$(BIN)/cubek-tune sweep demo
	$(BIN)/cubek-tune export tuned.json
	$(BIN)/cubek-run matmul 512x512x512 --table tuned.json

gpu: $(if $(GPU_PYTHON),,$(VENV)/.installed)
	@$(or $(GPU_PYTHON),$(BIN)/python) -m benchmarks.gpu.all --device $(DEVICE) --folder "$(RESULTS)" \
		$(MINUTES:%=--minutes %) $(ROUNDS:%=--rounds %) $(if $(STAGES),--only $(STAGES)) \
		$(if $(MOE_TIMES),--moe-times "$(MOE_TIMES)")

# What the compilers make of each sweep's first candidates. It needs no card, and takes 45 minutes.
gpu-code: $(VENV)/.installed $(OLDEST)/.installed
	$(OLDEST)/bin/python -m benchmarks.gpu.machine_code; oldest=$$?; \
		$(BIN)/python -m benchmarks.gpu.machine_code && exit $$oldest

test: $(VENV)/.installed
	$(BIN)/pytest $(PARALLEL) $(PYTEST)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# On the oldest pair of torch and Triton that is supported.
test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest $(PARALLEL) $(or $(PYTEST),$(VERSION_BOUND) -k "not card_check")

# With the real vLLM and SGLang. Each has a venv of its own, and the two take about 15 GB.
test-engines: $(ENGINES:%=$(ENGINE_VENV)-%/.installed)
	for engine in $(ENGINES); do \
		$(ENGINE_VENV)-$$engine/bin/pytest $(or $(PYTEST),tests/real_engines) || exit; done

WANTED = ".[dev]"
$(OLDEST)/.installed: WANTED = ".[test]" torch==2.11.0 triton==3.6.0
$(ENGINE_VENV)-vllm/.installed: WANTED = ".[test,models]" vllm==0.36.0
# Much of what SGLang requires is for a card, so it gets only what its kernels' modules import.
$(ENGINE_VENV)-sglang/.installed: ALONE = sglang==1.0.1
$(ENGINE_VENV)-sglang/.installed: WANTED = ".[test,models]" torch==2.15.0 torchvision==0.29.2 \
	transformers==5.19.0 apache-tvm-ffi==0.1.11 "meteorjson>=3.13,<4" aiohttp einops fastapi \
	ipython msgspec pybase64 pydantic pyzmq requests

%/.installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --no-compile --editable $(WANTED)
	$(if $(ALONE),$*/bin/pip install --quiet --no-compile --no-deps $(ALONE))
	touch $@
