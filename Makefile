# Every target sets up .venv by itself. To choose the interpreter: make run PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: run lab test lint notebooks setup

run: $(READY)
	$(BIN)/qwlab chat "What is a neural network? Answer briefly." --temperature 0 --max-new-tokens 128

# A notebook that comes with outputs is untrusted, and would show no live widget after a reload. The server's root is
# the clone, so that links to docs/ open.
lab: $(READY)
	$(BIN)/jupyter trust notebooks/[0-9][0-9]_*.ipynb
	$(BIN)/jupyter lab --ServerApp.root_dir=. --ContentsManager.preferred_dir=notebooks \
		$(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Runs the notebooks and saves their outputs in place.
notebooks: $(READY)
	TQDM_DISABLE=1 $(BIN)/jupyter nbconvert --execute --inplace notebooks/*.ipynb \
		--ExecutePreprocessor.record_timing=False --ExecutePreprocessor.store_widget_state=False
	$(BIN)/jupyter nbconvert --coalesce-streams --inplace notebooks/*.ipynb

setup: $(READY)

# pip is the last thing that venv writes, so a set-up that was cut short is done again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "qwlab needs Python 3.11 or later, and '$(PYTHON)' is older or absent. Name another: make PYTHON=python3.12" >&2; \
		exit 1; }
	$(PYTHON) -m venv .venv

$(READY): pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check -r requirements.txt -e .
	@touch $@
