CARGO ?= cargo
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
VENV := $(TARGET)/venv
LIBRARY := dist/lib/libnccl-net-weft.so
# What RCCL looks for under NCCL_NET_PLUGIN=weft.
RCCL_NAME := librccl-net-weft.so
COLLECTIVES := dist/lib/libweft.so
PROGRAM := dist/bin/weft

# Tracked and new files alike, so that nothing escapes the linters before it is committed.
# The old projects are test data that must never change.
SOURCES = $(wildcard $(shell git ls-files --cached --others --exclude-standard ':!cli/tests/old-projects'))
PYTHON_SOURCES = $(filter %.py,$(SOURCES))
SHELL_SOURCES = $(shell awk 'FNR == 1 && /^\#!.*[\/ ](ba)?sh$$/ { print FILENAME } { nextfile }' $(SOURCES))

.PHONY: all library collectives kernels program run test lint deps generate gpu-verify gpu-compare gpu-failover failover-plot clean
.PHONY: test-long simulate soak scale bench-failover bench-sick-rails bench-veth bench-long-path
.PHONY: gpu-grid grid grid-report test-benches
.PHONY: gpudirect-verify gpu-rdma gpu-train bench-codec bench-compression
.PHONY: test-conda test-soft-roce
.NOTPARALLEL:

all: library collectives program kit

# Naming the one crate type keeps link-time optimisation, which Cargo drops beside an rlib.
library:
	$(CARGO) rustc --release --locked --package nccl-weft --lib --crate-type cdylib
	install -D --compare -m 755 $(TARGET)/release/libnccl_net_weft.so $(LIBRARY)
	ln -sf $(notdir $(LIBRARY)) dist/lib/$(RCCL_NAME)

collectives:
	$(CARGO) build --release --locked --package nccl-weft-capi
	install -D --compare -m 755 $(TARGET)/release/libweft.so $(COLLECTIVES).0
	ln -sf libweft.so.0 $(COLLECTIVES)
	install -D --compare -m 644 include/weft.h dist/include/weft.h

program:
	$(CARGO) build --release --locked --package nccl-weft-cli
	install -D --compare -m 755 $(TARGET)/release/weft $(PROGRAM)

include plugin-api/kit.mk
include fuzz/fuzz.mk

run: all
	$(PROGRAM) bench --plugin $(LIBRARY)

test: deps all test-fuzz test-benches
	$(CARGO) test --locked --workspace --no-fail-fast

# The failover tests at full length and with no settings: about 25 minutes.
test-long: deps library
	TEST_LONG=1 $(CARGO) test --locked --test network -- failover:: --test-threads 8

simulate:
	WEFT_SIMULATION_SEEDS=0..100000 $(CARGO) test --release --locked --package nccl-weft-engine --test simulation every_byte_arrives_once_whatever
	WEFT_SIMULATION_SEEDS=0..5000 $(CARGO) test --release --locked --package nccl-weft-engine --test simulation two_fabrics
	WEFT_SIMULATION_SEEDS=0..20000 $(CARGO) test --release --locked --package nccl-weft-mux --test simulation

# The fault suite's random mix for thirty minutes, on every transport at once.
soak: export TEST_MIX_SECONDS ?= 1800
soak: deps all
	$(CARGO) build --locked --examples --test faults
	TEST_GUEST=1 $(CARGO) test --locked --test faults -- ::mix & guest=$$!; \
		$(CARGO) test --locked --test faults -- ::mix; host=$$?; wait $$guest && exit $$host

scale bench-failover: deps library
	$(CARGO) bench --locked --bench $(@:bench-%=%)

bench-sick-rails: deps library
	$(CARGO) bench --locked --bench sick_rails -- $(ARGS)

bench-codec:
	$(CARGO) bench --locked --package nccl-weft-codec -- $(ARGS)

bench-veth: deps library program
	benches/beside-iperf3

bench-long-path: deps library program
	benches/long_path.py $(ARGS)

bench-compression: deps library program
	benches/compression.py $(ARGS)

# The libfabric and UCX tests again, on conda-forge's newer builds. It needs micromamba.
test-conda: deps all $(TARGET)/conda/installed
	TEST_PREFIX=$(TARGET)/conda $(CARGO) test --locked --test fabrics -- --include-ignored --skip hardware:: --skip layout:: --skip soft_roce
	TEST_PREFIX=$(TARGET)/conda $(CARGO) test --locked --test faults -- libfabric_
	TEST_PREFIX=$(TARGET)/conda $(CARGO) test --locked --test faults -- ucx::

# In the emulated guest: the fault suite, and the whole conformance suite on libfabric and UCX.
test-soft-roce: deps all
	$(CARGO) test --locked --test fabrics -- --ignored soft_roce --test-threads 1
	TEST_GUEST=1 $(CARGO) test --locked --test faults

$(TARGET)/conda/installed:
	micromamba create --yes --quiet --prefix $(@D) --channel conda-forge libfabric=2.6 ucx=1.22
	touch $@

lint: deps $(VENV)/installed lint-fuzz
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	shellcheck $(SHELL_SOURCES)
	$(if $(PYTHON_SOURCES),$(VENV)/bin/ruff check $(PYTHON_SOURCES))
	$(if $(PYTHON_SOURCES),$(VENV)/bin/ruff format --check $(PYTHON_SOURCES))
	$(if $(PYTHON_SOURCES),$(VENV)/bin/mypy $(PYTHON_SOURCES))

.PHONY: valgrind simulate-mutants
valgrind: deps library
	$(CARGO) test --locked --test abi memcheck::

simulate-mutants:
	CARGO=$(CARGO) python3 tools/simulate_mutants.py $(TARGET)/mutants

deps:
	tools/install-packages tools/packages.txt
	tools/unpack-prometheus $(TARGET)/prometheus

$(VENV)/installed: tools/requirements.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

# Rewrites the checked-in files that are derived from the Rust source.
generate:
	REGENERATE=1 $(CARGO) test --workspace --tests generated_

# Rewrites the checked-in PTX. It needs the nvcc of CUDA 11 or 12, and no GPU.
kernels:
	collectives/kernels/compile

# Real NCCL on one GPU. These use dist/ as it is, so they need no Rust. ARGS=--help lists the options.
gpu-verify gpu-rdma: gpu-%:
	python3 tests/nccl/nccl_check.py $* $(ARGS)

gpu-grid gpu-compare gpu-train gpu-failover: gpu-%:
	python3 benches/nccl_bench.py $* $(ARGS)

# Every operation, size and layout, and then the heat map. It resumes from benches/grid.jsonl.
grid:
	python3 benches/nccl_bench.py grid --results benches/grid.jsonl $(ARGS)
	$(MAKE) grid-report

grid-report: $(VENV)/installed
	$(VENV)/bin/python benches/grid_report.py benches/grid.jsonl --picture docs/grid.svg \
		--headline README.md --details docs/performance.md

test-benches: library program $(VENV)/installed
	$(VENV)/bin/python -m unittest discover --start-directory benches/tests --top-level-directory benches

# Draws the recorded run of gpu-failover. It needs no GPU.
failover-plot: $(VENV)/installed
	$(VENV)/bin/python benches/failover_plot.py benches/failover.json docs/failover.svg

include packaging/packages.mk
include tools/manual/manual.mk
include tools/arm64/arm64.mk
# For a host with a GPU and an RDMA NIC: GPU memory to GPU memory through each port.
gpudirect-verify: library
	transports/verbs/tests/verbs/c/build $(TARGET)/gpudirect
	WEFT_TRANSPORT=verbs WEFT_RAILS=1 $(TARGET)/gpudirect/driver $(LIBRARY) gpudirect

clean:
	$(CARGO) clean
	rm -rf dist
