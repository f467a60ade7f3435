PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# A torch that PYTHON already has may be the one that matches torch_npu, so .venv shares it, and then pins nothing.
SHARED := $(VENV)/shares-torch
FIND_TORCH := from importlib.metadata import distribution; torch = distribution("torch"); \
	assert [*map(int, torch.version.split(".")[:2])] >= [2, 7]; \
	print("import site; site.addsitedir(%r)" % str(torch.locate_file("")))

.PHONY: run test test-notebooks contract docs lab lint notebooks

run: $(VENV)/.run  ## the founding cases; ARGS="--device npu" adds options
	$(BIN)/npu-kit run params/founding.yml --out runs/founding $(ARGS)

test: $(VENV)/.dev  ## ALL=1 adds the slow tests and the notebooks
	$(BIN)/pytest -n 2 --dist=worksteal -p no:nbval $(if $(ALL),,-m "not slow") $(ARGS)
	$(if $(ALL),$(MAKE) test-notebooks ARGS=)

test-notebooks: $(VENV)/.dev  ## execute the committed notebooks, and compare their outputs
	$(BIN)/pytest -n 2 --dist=loadscope --nbval --nbval-current-env --nbval-cell-timeout=300 notebooks $(ARGS)

contract: $(VENV)/.dev  ## the real torch_npu on a mock of CANN, for the tests to use from then on
	$(BIN)/python tests/contract/build.py .contract

lab: $(VENV)/.lab  ## it serves the whole checkout, so that the notebooks' links to the manual work
	$(BIN)/jupyter lab --notebook-dir=. --LabApp.default_url=/lab/tree/notebooks/00_start.ipynb $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/manual

notebooks: $(VENV)/.dev  ## execute the committed notebooks again
	$(BIN)/python tools/notebooks.py $(ARGS)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)
	$(PYTHON) -c '$(FIND_TORCH)' >$(SHARED) 2>/dev/null || rm $(SHARED)
	test ! -f $(SHARED) || cp $(SHARED) $$(echo $(VENV)/lib/python*/site-packages)/shared-torch.pth

# `make run` installs only the package; `lab` and `test` add the extra that their marker file is named for.
$(VENV)/.run $(VENV)/.lab $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet -e '.$(if $(filter run,$*),,[$*])' \
		$$(test -f $(SHARED) || echo --constraint constraints.txt)
	touch $@
