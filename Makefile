# Each target makes its own virtual environment from the pinned versions in requirements/.
PYTHON ?= python3
# Two ranks need two GPUs, or none.
DEVICE = $(shell [ "$$(nvidia-smi -L 2>/dev/null | grep -c ^GPU)" -ge 2 ] || echo ISOTRAIN_DEVICE=cpu)
# The tests start hundreds of processes, which would each compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint bench
.PRECIOUS: .venv-%/ready

demo: .venv-demo/ready
	$(DEVICE) .venv-demo/bin/isotrain launch -n 2 examples/finetune_lm.py $(ARGS)

test: .venv-test/ready
	.venv-test/bin/pytest -n 2 --dist loadfile $(ARGS)

quick: .venv-test/ready
	.venv-test/bin/pytest -m quick $(ARGS)

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

bench: .venv-bench/ready
	$(DEVICE) PATH="$(CURDIR)/.venv-bench/bin:$$PATH" python benchmarks/all.py $(ARGS)

.venv-%/ready: requirements/%.in requirements/pins.txt pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet -c requirements/pins.txt torch
	.venv-$*/bin/pip install --quiet -c requirements/pins.txt -r $< -e .
	touch $@
