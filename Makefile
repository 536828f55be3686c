BIN := .venv/bin
# The system's uv, or a private copy in .uv. uv reads the Python version from .python-version.
UV := $(or $(shell command -v uv),.uv/bin/uv)

.PHONY: install demo test test-slow lint docs bench gpu-check constraints

install: .venv/installed

# Outside the checkout, because pyenv would read .python-version there and may lack that version.
.uv/bin/uv:
	cd / && python3 -m pip install --quiet --target "$(CURDIR)/.uv" uv

.venv/installed: .python-version pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/histotune run hybrid_b3 --quick --data demo --trials 20

test: install
	$(BIN)/pytest -m "not slow"

test-slow: install
	$(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/zensical build --clean --strict

bench: install
	PYTHONPATH=tests $(BIN)/python -m benchmarks.searches $(ARGS)

# Installs nothing: without .venv it uses the Python on PATH.
gpu-check:
	$(or $(wildcard $(BIN)/python),python3) tests/benchmarks/gpu_check.py $(ARGS)

# Upgrades constraints.txt to the latest releases. torch pins its own CUDA packages, which differ by platform.
constraints: | $(UV)
	echo "# The tested versions: pip install -c constraints.txt ." >constraints.txt
	$(UV) pip compile --quiet --no-header --no-annotate --extra dev pyproject.toml | grep -Ev '^(nvidia-|cuda-|triton=)' >>constraints.txt
