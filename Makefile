PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint bench

demo: $(INSTALLED)
	$(BIN)/lightning-tasks fit --config go.yaml

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

# mypy does not follow setup.cfg's package_dir, so it checks a tree of links laid out as the installed package.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed/lightning_tasks
	cd build/typed/lightning_tasks && ln -s ../../../lightning_tasks/* ../../../callbacks ../../../configs ../../../datamodules .
	cd build/typed && "$(abspath $(BIN))/mypy" --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p lightning_tasks

bench: $(INSTALLED)
	$(BIN)/python benchmarks/go_step.py
	$(BIN)/python benchmarks/go_shuffle.py
	$(BIN)/python benchmarks/vision_loader.py
	$(BIN)/python benchmarks/lorenz_epoch.py
	$(BIN)/python benchmarks/handwriting_step.py
	$(BIN)/python benchmarks/memory_parts.py

$(INSTALLED): setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
