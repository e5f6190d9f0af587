PYTHON ?= python3
BIN := .venv/bin
# Small networks run fastest on one thread.
export OMP_NUM_THREADS ?= 1

.PHONY: install demo test lint docs check-install results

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

# A run that this code has recorded is skipped, so an interrupted call resumes. It needs the benchmark extra.
RECORD = $(BIN)/python -m benchmarks.$(1) --record
THREE := --seeds 100 101 102
results: install
	$(call RECORD,options)
	$(call RECORD,goal_changes) $(THREE)
	$(call RECORD,deep_sea) $(THREE) --size 30 --episodes 5000 --variants bootstrapped
	$(call RECORD,deep_sea) $(THREE) --size 50 --episodes 5000 --variants preset
	$(call RECORD,ensemble_defaults) $(THREE) --variants cartpole acrobot mountain-car
	$(call RECORD,digits_bandit) $(THREE)
	$(call RECORD,bsuite_subset) $(THREE)
	$(call RECORD,constraints) $(THREE) --variants tank tank-penalty pendulum pendulum-penalty highway highway-penalty
	$(call RECORD,locomotion) $(THREE)
	$(call RECORD,locomotion) $(THREE) --agent sac
	$(call RECORD,ml1) $(THREE)
	$(call RECORD,ml1) $(THREE) --variants varibad blind --problem push --steps 500000

check-install:
	$(PYTHON) scripts/check_install.py
