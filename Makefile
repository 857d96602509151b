# By default every target sets up .venv. To use an existing environment instead: make test PYTHON=python
EXTRAS ?= dev
export TAG =
VERIFY_JOBS = auto
MODES = forward,full
# The oldest and the newest that pyproject.toml allows. The tests compile every kernel under both.
TRITON_VERSIONS = 3.6 3.9
VENV_PYTHON := .venv/bin/python
# Not `?=`: a PYTHON that happens to be exported should not get this project installed into it.
PYTHON = $(VENV_PYTHON)
# -P keeps this folder off the path, where kernels/ would shadow Hugging Face's package.
RUN = $(PYTHON) -P -m

.PHONY: help install test lint bench-all bench-long bench-engines figures

help:
	@echo "make test           run the tests"
	@echo "make lint           run ruff, mypy and import-linter"
	@echo "make bench-all      verify, time and plot every installed kernel, into results/report.md"
	@echo "make bench-long     the same, with the long lists of cases and the sweeps over lengths"
	@echo "make bench-engines  time vLLM and transformers on kcli and on their own attention"
	@echo "make figures        write docs/performance.md from rows exported to docs/results"

ifeq ($(PYTHON),$(VENV_PYTHON))
install: .venv/installed-$(EXTRAS)

.venv/installed-$(EXTRAS): pyproject.toml
	test -x $(PYTHON) || python3 -m venv .venv
	$(PYTHON) -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

test: export TRITONS = $(CURDIR)/.venv/tritons
test: $(TRITON_VERSIONS:%=.venv/tritons/%)

.venv/tritons/%: | install
	$(PYTHON) -m pip install --quiet --no-deps --target $@ 'triton==$*.*'
else
# An environment that already runs this checkout is left as it is, so this also works offline.
install:
	@$(PYTHON) -P -c 'import kcli, os, psutil, pytest, xdist; assert os.path.samefile(kcli.__path__[0], "kcli")' \
		2>/dev/null || $(PYTHON) -m pip install --quiet --editable ".[$(EXTRAS)]"
endif

# The tests start hundreds of processes, which must not each compile the sources again.
test: install
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(RUN) pytest --numprocesses auto --maxprocesses 12 --dist worksteal $(PYTEST_ARGS)

# mypy and import-linter cannot follow pyproject's package-dir, so they get the installed layout as links.
lint: install
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	rm -rf build/typed/kcli && mkdir -p build/typed/kcli
	ln -sr kcli/* kernels references build/typed/kcli/
	python=$$($(PYTHON) -c 'import sys; print(sys.executable)') && cd build/typed && \
		"$$python" -m mypy --config-file ../../pyproject.toml -p kcli && \
		"$$python" -c 'from importlinter.cli import lint_imports_command as main; main()' \
			../../pyproject.toml --no-cache --no-logo

# A kernel that fails does not keep the others from being timed, or out of the report.
bench-all: SWEEP = --grid standard --sample-time 0.1
bench-all: VERIFY = --quick
bench-long: VERIFY = --full
bench-all bench-long: install
	@failed=0; \
	echo "Step 1 of 3: verify"; $(RUN) kcli verify --jobs $(VERIFY_JOBS) $(VERIFY) || failed=1; \
	echo "Step 2 of 3: sweep"; \
	$(RUN) kcli sweep --all --jobs $(VERIFY_JOBS) --mode $(MODES) --tag "$$TAG" $(SWEEP) || failed=1; \
	echo "Step 3 of 3: report"; $(RUN) kcli report --tag "$$TAG" && exit $$failed

bench-engines: install
	$(PYTHON) benchmarks/vllm_throughput.py
	$(PYTHON) benchmarks/transformers_generate.py

figures: install
	$(RUN) kcli report --results docs/results --no-pictures --output docs/performance.md
	$(RUN) kcli plot mta --results docs/results --mode full --output docs
