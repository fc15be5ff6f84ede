# Each target makes its own virtual environment from the pinned versions in requirements/.
PYTHON ?= python3
# Another release of torch than the pinned one: `make test TORCH=2.11.0`.
TORCH ?=
TEST = .venv-test$(if $(TORCH),-$(TORCH))
# nvidia-smi also lists the GPUs that CUDA_VISIBLE_DEVICES hides.
GPUS = $(shell nvidia-smi -L 2>/dev/null | awk -v visible="$${CUDA_VISIBLE_DEVICES-all}" \
	'/^GPU/ && (visible == "all" || n < split(visible, ids, ",")) { n++ } END { print n + 0 }')
# Two ranks need two GPUs, or none.
DEVICE = $(if $(filter 0 1,$(GPUS)),ISOTRAIN_DEVICE=cpu)
TESTING = -n 2 --dist loadfile
# The tests start hundreds of processes, which would each compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick sim lint docs bench gpu
.PRECIOUS: .venv-%/ready .venv-test-%/ready

demo: .venv-demo/ready
	$(DEVICE) .venv-demo/bin/isotrain launch -n 2 examples/finetune_lm.py $(ARGS)

test: $(TEST)/ready
	$(TEST)/bin/pytest $(TESTING) $(ARGS)

quick: $(TEST)/ready
	$(TEST)/bin/pytest -m quick $(ARGS)

sim: .venv-test/ready
	.venv-test/bin/pytest --sim $(TESTING) $(ARGS)

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

docs: .venv-test/ready
	.venv-test/bin/mkdocs build

bench: .venv-bench/ready
	$(DEVICE) PATH="$(CURDIR)/.venv-bench/bin:$$PATH" python benchmarks/all.py $(ARGS)

# With the torch at hand, which suits this machine's driver.
gpu:
	$(PYTHON) -m tests.gpu $(ARGS)

.venv-%/ready: requirements/%.in requirements/pins.txt pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet -c requirements/pins.txt torch
	.venv-$*/bin/pip install --quiet -c requirements/pins.txt -r $< -e .
	touch $@

# Each release of torch asks for a triton and a setuptools of its own.
.venv-test-%/ready: requirements/test.in requirements/pins.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	grep -vE '^(torch|triton|setuptools)==' requirements/pins.txt > $(@D)/pins.txt
	echo torch==$* >> $(@D)/pins.txt
	$(@D)/bin/pip install --quiet -c $(@D)/pins.txt -r $< -e .
	touch $@
