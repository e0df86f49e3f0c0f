PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Reordering would leave the files with one long test for last.
PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-slow lint gpu-bundle

install: .venv/installed

.venv/installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/nerp demo

# The workers fill the cores, so threads within each would only wait for one another.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/integration tests/compatibility tests/unit -m 'not slow' $(PARALLEL)

test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/integration tests/compatibility tests/unit -m slow $(PARALLEL)
	$(BIN)/pytest tests/e2e tests/reference

# WEIGHTS is an optional open_clip checkpoint of ViT-B/16.
gpu-bundle: install
	$(BIN)/python -m benchmarks.gpu.bundle $(if $(WEIGHTS),--weights $(WEIGHTS))

# mypy and import-linter cannot follow `package-dir`, so they read a copy laid out as the wheel is.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -RL nerp pyproject.toml build/lint/ && cp -RL flows tasks prompts build/lint/nerp/
	cd build/lint && ../../$(BIN)/mypy --cache-dir ../../.mypy_cache nerp
	cd build/lint && ../../$(BIN)/lint-imports --no-cache
