# Every target first sets up what it needs in .venv.
ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
PIP := $(BIN)/pip.exe
else
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip
endif
INSTALL := $(BIN)/python -m pip install -qq --disable-pip-version-check -c constraints.txt

.PHONY: help demo test test-quick test-slow loops coverage lint docs bench overhead drift study peers
.PHONY: test-portable test-platforms test-oldest test-newest test-windows test-arm bench-windows
.SILENT:
.NOTPARALLEL:

help:
	echo "make demo           train a small GPT with torch and with leanstep (TEXT=file for your own text)"
	echo "make test           run the tests"
	echo "make test-quick     run the tests of the core, in under two minutes"
	echo "make test-slow      run the tests that need many gigabytes or minutes"
	echo "make loops          compare random training loops with torch (ARGS='--minutes 60')"
	echo "make test-portable  run the tests that need neither Linux nor other libraries"
	echo "make test-platforms run those on the oldest and newest torch, under wine and under qemu"
	echo "make coverage       list the lines that the tests on the simulated GPU leave out"
	echo "make lint           check style, format and types"
	echo "make docs           build the manual and the API reference into out/docs"
	echo "make bench          measure speed and memory beside the targets (ARGS=--help lists the rows)"
	echo "make bench-windows  measure small tensors and threads under wine"
	echo "make overhead       measure what many or changing tensors cost the runtime"
	echo "make drift          measure each format's drift from fp32 AdamW"
	echo "make study          train to the end in every format and compare the losses (40 minutes)"
	echo "make peers          install other libraries for the benchmarks to compare with"

demo: .venv/.has-demo
	$(BIN)/python examples/demo.py $(if $(value TEXT),--text '$(subst ','\'',$(value TEXT))') $(ARGS)

# One thread for each worker: OpenMP teams that share cores spend their time waiting.
test: .venv/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

CORE_TESTS := tests/ir tests/schedule tests/optimizers tests/rules/test_torch_equality.py \
	tests/checkpoint/test_one_form.py tests/test_digests.py tests/test_layers.py tests/test_pickles.py

test-quick: .venv/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -k 'not triton' $(CORE_TESTS) $(ARGS)

test-slow: .venv/.has-test
	$(BIN)/python -m pytest -q -m slow $(ARGS)

loops: .venv/.has-test
	PYTHONPATH=tests $(BIN)/python -m support.loops $(or $(ARGS),--minutes 5)

# What may differ between systems: the bits, native code, files and the command.
PORTABLE_TESTS := @tests/platforms/portable.txt
# What may also differ between releases of torch and of transformers.
RELEASE_TESTS := tests/test_*.py tests/optimizers tests/state tests/step/test_backward.py \
	tests/step/test_gradients_off_device.py tests/muon/test_muon.py tests/launcher \
	tests/checkpoint/test_one_form.py tests/cli/test_help.py tests/cli/test_export_renamed.py
TRITON_TESTS := tests/backends/test_ptx.py tests/backends/test_triton_compile.py

test-portable: .venv/.has-portable
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q $(PORTABLE_TESTS) $(ARGS)

test-platforms: test-oldest test-newest test-windows test-arm

test-oldest test-newest: test-%:
	OMP_NUM_THREADS=1 tests/platforms/$*.sh -m pytest -q -k 'not triton' $(RELEASE_TESTS) $(ARGS)
	OMP_NUM_THREADS=1 tests/platforms/$*.sh -m pytest -q $(TRITON_TESTS) $(ARGS)

test-windows test-arm: test-%:
	OMP_NUM_THREADS=1 tests/platforms/$*.sh -m pytest -q $(PORTABLE_TESTS) $(ARGS)

coverage: .venv/.has-test
	$(BIN)/coverage erase
	OMP_NUM_THREADS=1 $(BIN)/coverage run -m pytest -q -n 2 --dist worksteal -m '' $(or $(ARGS),tests/simulated)
	$(BIN)/coverage combine -q
	$(BIN)/coverage report --show-missing --skip-covered

lint: .venv/.has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: .venv/.has-docs
	$(BIN)/mkdocs build --quiet $(ARGS)

bench: .venv/.has-leanstep
	$(BIN)/python benchmarks/cpu.py $(ARGS)

# A fallback to slower code warns, and here that is an error.
bench-windows:
	tests/platforms/windows.sh -W error::RuntimeWarning benchmarks/cpu.py small threads

overhead: .venv/.has-leanstep
	$(BIN)/python benchmarks/overhead.py $(ARGS)

drift: .venv/.has-leanstep
	$(BIN)/python benchmarks/drift.py $(ARGS)

study: .venv/.has-demo
	$(BIN)/python benchmarks/convergence.py $(ARGS)

peers: .venv/.has-peers

$(PIP):
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("leanstep needs Python 3.10 or newer; name one with make PYTHON=...")'
	echo "Creating .venv ..."
	$(PYTHON) -m venv .venv

# torch goes in first and alone, so that no other package gets to choose its version.
.venv/.has-torch: constraints.txt | $(PIP)
	echo "Installing torch, which can take a few minutes ..."
	$(INSTALL) torch
	touch $@

.venv/.has-leanstep: pyproject.toml src/leanstep/_version.py .venv/.has-torch
	echo "Installing leanstep ..."
	$(INSTALL) -e .
	touch $@

.venv/.has-demo .venv/.has-docs .venv/.has-test .venv/.has-peers .venv/.has-portable: .venv/.has-%: pyproject.toml src/leanstep/_version.py .venv/.has-torch
	echo "Installing leanstep[$*] ..."
	$(INSTALL) -e '.[$*]'
	touch $@ .venv/.has-leanstep
