PYTHON ?= python3
BIN := .venv/bin

# With an NVIDIA driver, the extra that suits it is installed too. `make CUDA=cuda12 ...` overrides this.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12" }')
comma := ,

.PHONY: demo test lint
.PRECIOUS: .venv/has-%

demo: .venv/has-demo
	@$(BIN)/python examples/demo.py

test: .venv/has-test
	$(BIN)/pytest -q -n auto

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e ".[$*$(if $(CUDA),$(comma)$(CUDA))]"
	@touch $@
