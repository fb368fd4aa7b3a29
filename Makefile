# Needs Python 3.11 or later, and make. Everything else is installed on first use.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(CURDIR)/.tools/redis/bin:$(PATH)
export VLLM_NO_USAGE_STATS := 1
export DO_NOT_TRACK := 1
export HF_HUB_DISABLE_TELEMETRY := 1
# Many tests start a process, which is much slower without cached bytecode.
export PYTHONDONTWRITEBYTECODE :=

UV_VERSION := 0.13.15
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode -c constraints.txt
BENCHMARKS := pipeline parsing torch_engine torch_pipeline masking durability gateway batch scaling hold_up fsync \
	affinity fairness listing subscriptions release logprobs

.PHONY: demo demo-failover quick test lint soak fuzz test-vllm test-servers test-compose test-upgrade \
	test-clients test-helm test-install test-long marathon benchmarks constraints redis

# On a machine without a GPU, this torch needs no CUDA libraries. It comes from PyTorch's own index,
# so where only a mirror of the usual one can be reached, the usual torch is installed.
demo demo-failover: LIGHTER = $(INSTALL) --torch-backend auto -e '.[torch]' ||
demo: .venv/.runtime redis
	@echo "SmolLM2 is no reasoning model: its reasoning here is prompted, by two example turns."
	@echo "Asking: What is the weather like in Lisbon?"
	@$(BIN)/unspool run --engine torch --device cpu --job examples/demo.json

demo-failover: .venv/.runtime redis
	@$(BIN)/python examples/failover.py

# A file that is marked as a whole is not even imported, which spares every process loading torch.
# There are more processes than cores, because many tests wait.
NOT_QUICK = $(shell grep -rlE --include='test_*.py' '^pytestmark.*mark\.(model|slow|vllm|compose|clients|helm)' tests)
quick: lint redis
	@$(BIN)/pytest -q --numprocesses 4 --dist worksteal $(addprefix --ignore=,$(NOT_QUICK)) \
		-m 'not (model or slow or vllm or compose or upgrade or install or long or clients or helm)'

test: lint redis
	$(BIN)/pytest -q --numprocesses 4 --dist loadfile --no-loadscope-reorder

test-long: .venv/.dev redis
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile -m 'long and not vllm'

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/.dev redis
	$(BIN)/python -m tests.soak

marathon: .venv/.dev redis
	$(BIN)/python -m tests.soak.marathon "$$(bash scripts/get-release.sh)/venv/bin"

FUZZ_SECONDS ?= 60
fuzz: .venv/.dev redis
	$(INSTALL) --group fuzz
	@for reader in jobs schemas outputs batch_lines; do \
		$(BIN)/python -m tests.fuzz.readers $$reader -max_total_time=$(FUZZ_SECONDS) || exit 1; done
	$(BIN)/python -m tests.fuzz.gateway

test-vllm test-servers test-compose test-upgrade test-clients test-helm: .venv/.dev redis
	bash scripts/$@.sh

test-install: .venv/.dev redis
	$(BIN)/pytest -q -m install tests/system/test_install.py

benchmarks: .venv/.dev redis
	$(INSTALL) --group benchmarks
	@missed=0; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || missed=1; done; \
	exit $$missed

# vLLM is left out: it pins a torch of its own, so it gets an environment of its own.
constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--extra torch --extra openai --extra otel --group dev --group fuzz --group benchmarks pyproject.toml \
		-o constraints.txt

redis:
	@sh scripts/get-redis.sh

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv==$(UV_VERSION)

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/uv
	$(LIGHTER) $(INSTALL) -e '.[torch]'
	@touch $@

.venv/.dev: .venv/.runtime
	$(INSTALL) -e '.[torch,openai,otel]' --group dev
	@touch $@
