PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo check test test-all test-lowest lint notebooks bench gpu-check gpu-check-packages

demo: $(INSTALLED)
	$(BIN)/lightning-tasks fit --config go.yaml

check: $(INSTALLED)
	$(MAKE) --jobs 2 lint test ARGS='-m "not slow and not long" $(ARGS)'

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m "not long" $(ARGS)

test-all: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

# With no extra, and each dependency at the lower bound that setup.cfg gives it.
LOWEST := build/lowest
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	sed -n '/^install_requires/,/^$$/s/>=/==/p' setup.cfg > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install --quiet --requirement $(LOWEST)/requirements.txt --editable . hypothesis pytest pytest-xdist
	$(LOWEST)/bin/python -m pytest -n 2 --dist loadgroup --core-only $(ARGS)

# Runs them in full, in an empty folder, and stores what they show.
notebooks: $(INSTALLED)
	rm -rf build/notebooks && mkdir -p build/notebooks && cp notebooks/*.ipynb build/notebooks
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter execute --inplace build/notebooks/*.ipynb
	cp build/notebooks/*.ipynb notebooks

# mypy does not follow setup.cfg's package_dir, so it checks a tree of links laid out as the installed package.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed/lightning_tasks
	cd build/typed/lightning_tasks && ln -s ../../../lightning_tasks/* ../../../callbacks ../../../configs ../../../datamodules .
	cd build/typed && "$(abspath $(BIN))/mypy" --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p lightning_tasks

# To take turns with an original, name its checkout: make bench KATAGO=DIR GO_ROWS=FILE EVO_MEMORY=DIR FOURDVAR=DIR CURSIVE=DIR DAPPER_PYTHON=FILE
# Those that score your data or a trained run need it named: PHOTOS=DIR MEMORY_RUN=DIR HAND_RUN=DIR GO_NET=FILE GO_LOOP=DIR
beside = $(if $(1),--original "$(1)")
bench: $(INSTALLED)
	$(BIN)/python benchmarks/workloads.py
	$(BIN)/python benchmarks/go_step.py $(call beside,$(KATAGO)) $(if $(GO_ROWS),--rows "$(GO_ROWS)")
	$(BIN)/python benchmarks/go_quality.py $(call beside,$(KATAGO))
	$(BIN)/python benchmarks/go_shuffle.py
	$(BIN)/python benchmarks/memory_parts.py $(call beside,$(EVO_MEMORY))
	$(BIN)/python benchmarks/vision_loader.py
	$(BIN)/python benchmarks/vision_loader.py --auto-augment rand-m9-mstd0.5-inc1
	$(BIN)/python benchmarks/vision_stores.py
	$(BIN)/python benchmarks/vision_step.py
	$(BIN)/python benchmarks/lorenz_epoch.py $(call beside,$(FOURDVAR))
	$(BIN)/python benchmarks/lorenz_assimilation.py $(call beside,$(DAPPER_PYTHON))
	$(BIN)/python benchmarks/handwriting_step.py $(call beside,$(CURSIVE))
	$(BIN)/python benchmarks/compile_auto.py
	$(BIN)/python benchmarks/host_batches.py
	$(BIN)/python benchmarks/callbacks_cost.py
	$(BIN)/python benchmarks/checkpoint_stall.py
	$(BIN)/python benchmarks/lightning_cli.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/report_size.py
	$(BIN)/python benchmarks/probe_folds.py
	$(if $(PHOTOS),$(BIN)/python benchmarks/vision_probe.py --data "$(PHOTOS)")
	$(if $(MEMORY_RUN),$(BIN)/python benchmarks/memory_speed.py "$(MEMORY_RUN)")
	$(if $(HAND_RUN),$(BIN)/python benchmarks/handwriting_spelling.py "$(HAND_RUN)")
	$(if $(GO_NET),$(BIN)/python benchmarks/go_finetune.py "$(GO_NET)" build/go-finetune)
	$(if $(GO_LOOP),$(BIN)/python benchmarks/go_loop.py "$(GO_LOOP)" $(if $(GO_NET),--ladder "$(GO_NET)"))
	$(if $(GO_NET),$(BIN)/python benchmarks/go_distill.py "$(GO_NET)" build/go-distill)

# It installs nothing. It takes .venv if there is one, unless PYTHON is given on the command line.
# To time the rivals too, name their checkouts: make gpu-check KATAGO=DIR TIMM=DIR
AT_HAND = $(if $(findstring command,$(origin PYTHON)),$(PYTHON),$(firstword $(wildcard $(BIN)/python) $(PYTHON)))
DEVICE ?= auto
REPORT ?= gpu-check.md
gpu-check:
	"$(AT_HAND)" -m benchmarks.gpu_check --device "$(DEVICE)" --report "$(REPORT)" $(if $(KATAGO),--katago "$(KATAGO)") \
		$(if $(TIMM),--timm "$(TIMM)") $(if $(FASHION_MNIST),--fashion-mnist "$(FASHION_MNIST)") $(ARGS)

# What a machine with torch, Lightning, timm and transformers may lack. For another Python: ARGS='--python-version 3.12'
gpu-check-packages:
	rm -rf build/packages
	"$(AT_HAND)" -m pip install --quiet --no-deps --no-compile --only-binary :all: --target build/packages $(ARGS) \
		$$(sed -nE 's/^ +(jsonargparse|chardet|puremagic|omegaconf|orjson|simplejpeg|google-crc32c)(\[.*\])?/\1/p' setup.cfg) \
		docstring-parser typeshed-client
	"$(AT_HAND)" -m pip install --quiet --no-compile --only-binary :all: --target build/packages $(ARGS) \
		$$(sed -nE 's/^ +(pydantic>)/\1/p' setup.cfg)
	"$(AT_HAND)" -m pip install --quiet --no-deps --no-compile --target build/packages $$(sed -nE 's/^ +(tfrecord>)/\1/p' setup.cfg)
	mkdir build/packages/newer && mv build/packages/typing_extensions.py build/packages/newer

$(INSTALLED): setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
