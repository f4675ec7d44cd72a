MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
PYTHON ?= python3

# The tests start hundreds of processes. Without cached bytecode, each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
KERNELS := $(wildcard engine/kernels/native/csrc/*)
PROTOC = PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -I. kvbaton/protos/v1/*.proto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1)

.PHONY: install redis tools system-packages serve test test-launch test-mesh test-engine test-rest test-installs test-xla test-arm quick chaos lint protos clean

install: .venv/installed redis

.venv/installed: pyproject.toml setup.py constraints.txt $(KERNELS)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "kvbaton needs Python 3.11 or later: make install PYTHON=python3.12"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	@touch $@

# torch_xla needs an older torch. The kernels are already built in place, so no compiler is offered.
.venv-xla/installed: Makefile pyproject.toml constraints.txt | .venv/installed
	test -x .venv-xla/bin/pip || $(PYTHON) -m venv .venv-xla
	grep -v -e '^torch=' -e '^triton=' constraints.txt > .venv-xla/constraints.txt
	CC=false .venv-xla/bin/pip install -q --no-compile -c .venv-xla/constraints.txt --editable '.[xla,test]' 'torch_xla[pallas]'
	@touch $@

redis:
	@command -v redis-server >/dev/null || sh deploy/install-redis.sh

tools:
	@sh tests/install-tools.sh

serve: install
	@exec $(BIN)/kvbaton serve $(MODEL) $(ARGS)

# Three jobs run at a time, because most tests spend much of their time waiting.
# The tests that start Ray and those that watch /dev/shm must stay in the same job.
LAUNCH_TESTS := tests/launch tests/mesh/test_layouts.py tests/mesh/test_ranks.py
INSTALL_TESTS := tests/launch/test_install.py
MESH_TESTS := tests/faults tests/mesh

test:
	$(MAKE) -j2 .venv/installed system-packages
	$(MAKE) -j3 test-launch test-mesh test-installs test-engine test-rest test-arm lint

# One after the other, since both may call apt.
system-packages: redis
	$(MAKE) tools

test-launch: install tools
	$(BIN)/pytest -q $(LAUNCH_TESTS) --ignore=$(INSTALL_TESTS) $(ARGS)

test-mesh: install tools
	$(BIN)/pytest -q $(MESH_TESTS) $(addprefix --ignore=,$(LAUNCH_TESTS)) $(ARGS)

test-engine: install
	$(BIN)/pytest -q tests/engine $(ARGS)

test-rest: install tools
	$(BIN)/pytest -q $(addprefix --ignore=,$(LAUNCH_TESTS) $(MESH_TESTS) tests/engine) $(ARGS)

test-installs: install tools
	$(BIN)/pytest -q $(INSTALL_TESTS) $(ARGS)
	$(MAKE) test-xla

test-xla: .venv-xla/installed redis
	.venv-xla/bin/pytest -q -m xla tests/engine tests/xla

# The Arm kernels under qemu. The fullest variant gets all but the longest cases, and the other two get those
# where their instructions differ. ARGS='-k neon' runs every case on all three. On Arm, test-engine runs them.
ARM_TESTS := kernels attention_kinds long_attention quantization minifloat_kernels recurrent_kernels sampler lora
ARM_CASES := neon_bf16 and not (share_its_prefix and None or test_lora.py and not (half_precision or w4a8)) \
	or neon and (dequantized or widened_exactly or test_lookup or as_torch_rounds or test_latent_attention)

test-arm: install tools
ifeq ($(shell uname -m),x86_64)
	EMULATE_ARM=1 $(BIN)/pytest -q $(ARM_TESTS:%=tests/engine/test_%.py) -k '$(ARM_CASES)' $(ARGS)
endif

quick: install
	$(BIN)/pytest -m 'not slow' --numprocesses 2 --dist loadfile $(ARGS)

chaos: install
	CHAOS_SECONDS=600 $(BIN)/pytest tests/faults/test_chaos.py -rP $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/buf lint
	@rm -rf build/stubs && mkdir -p build/stubs && $(call PROTOC,build/stubs)
	@diff -r -x '*.proto' -x __init__.py -x __pycache__ build/stubs/kvbaton/protos/v1 protos/v1 || \
		{ echo "The stubs are out of date: make protos"; exit 1; }

protos: install
	$(call PROTOC,.)

clean:
	rm -rf .venv .venv-xla build dist *.egg-info engine/kernels/native/*.so
