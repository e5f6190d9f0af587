PYTHON ?= python3
BIN := .venv/bin
# Small networks run fastest on one thread.
export OMP_NUM_THREADS ?= 1

.PHONY: install demo test lint docs check-install

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[extra,mujoco,onnx,plot,zoo,ray,dev]'
	$(BIN)/python -m pip install --quiet --no-deps metaworld==3.1.2  # it pins an older MuJoCo than it needs
	$(BIN)/python -m pip install --quiet --no-deps obp==0.4.1  # only its data is used
	touch $@

demo: install
	$(BIN)/python -m examples.demo

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --quiet

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build

check-install:
	$(PYTHON) scripts/check_install.py
