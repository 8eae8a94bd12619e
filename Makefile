# Every target sets up what it needs in $(VENV). A torch that you already have is used as it is.
PYTHON ?= python3
VENV ?= .venv
# A requirement such as 'torch==2.11.*' installs that release in $(VENV) instead.
TORCH ?=
XPU_CASES ?= full
RELEASES = 2.11 2.12 2.13 2.14 2.15 2.16
# For the older torch releases and Intel's Triton. The variable lets pyenv look past .python-version.
OLDEST_PYTHON ?= PYENV_VERSION=3.12 python3.12
OLDEST = PYTHON='$(OLDEST_PYTHON)' VENV=.venv-2.11 TORCH='torch==2.11.*'

BIN = $(abspath $(VENV))/bin
READY = $(VENV)/.ready

.PHONY: demo test lint fuzz sanitize test-long test-oldest test-releases xpu-check

demo: $(READY)
	$(BIN)/inductor-xpu-norm demo

test: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 8 $(PYTEST_ARGS)

# mypy and import-linter cannot follow setuptools' package-dir, so they read an installed tree.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/python -m pip install -q --no-deps --target build/typed .
	cp -r tools build/typed
	cd build/typed && $(BIN)/mypy --config-file ../../pyproject.toml -p inductor_xpu_norm -p tools
	cd build/typed && $(BIN)/lint-imports --no-cache ../../pyproject.toml

fuzz: $(READY)
	$(BIN)/pytest -q -n auto -m slow tests/lowering/test_generated_graphs.py

# Needs an NVIDIA GPU. Without torch's caching allocator, each tensor has bounds of its own.
# Emulated casts turn off fused multiply-adds. Fused, the lanes' copies of a sum differ in the last bit,
# and racecheck reports Triton's one store of them all to the same address.
sanitize: export TORCHINDUCTOR_EMULATE_PRECISION_CASTS = 1
sanitize: $(READY)
	for tool in memcheck racecheck; do PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool \
		--error-exitcode 1 --target-processes application-only --kernel-name kns=xpu_norm \
		$(BIN)/python $(BIN)/pytest -q tests/templates/test_strategies.py tests/lowering/codegen/test_batches.py \
		tests/lowering/test_image_norms.py -m "not gpu" || exit; done

test-long: $(READY)
	$(BIN)/python -m pip install -q -r requirements-long.txt "torch==$$($(BIN)/python -c 'import importlib.metadata as m; print(m.version("torch"))')"
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m slow --ignore tests/lowering/test_generated_graphs.py

test-oldest:
	$(MAKE) test $(OLDEST)

test-releases:
	for release in $(RELEASES); do $(MAKE) test $(OLDEST) VENV=.venv-$$release TORCH="torch==$$release.*" || exit; done

xpu-check:
	$(MAKE) .venv-2.11/.ready $(OLDEST)
	tools/setup_xpu_tools.sh $(CURDIR)/.venv-2.11/bin/python .xpu-tools
	.venv-2.11/bin/python -m tools.xpu_check .xpu-tools $(XPU_CASES)

$(READY): pyproject.toml tools/setup_venv.py
	$(PYTHON) tools/setup_venv.py $(VENV) $(if $(TORCH),--torch '$(TORCH)')
	touch $@
