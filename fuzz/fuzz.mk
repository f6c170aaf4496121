# FUZZ_SECONDS is the time for each of FUZZ_TARGETS.
FUZZ_SECONDS ?= 30
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/targets/*.rs)))
FUZZ_DIR := $(TARGET)/fuzz
CARGO_FUZZ := $(TARGET)/tools/bin/cargo-fuzz
# The crates that open their parsers under `cfg(fuzzing)`.
FUZZED_CRATES := $(addprefix --package nccl-weft-,collectives mux tcp verbs)

.PHONY: fuzz lint-fuzz test-fuzz

$(CARGO_FUZZ):
	$(CARGO) install --locked --debug --root $(TARGET)/tools cargo-fuzz@0.13.2

# Sanitizers need a nightly compiler, so the targets check their own memory.
fuzz: $(CARGO_FUZZ)
	tools/install-packages fuzz/packages.txt
	set -e; for target in $(FUZZ_TARGETS); do \
	  mkdir -p $(FUZZ_DIR)/corpus/$$target; \
	  $(CARGO_FUZZ) run --sanitizer none --debug-assertions --target-dir $(FUZZ_DIR) \
	    $$target $(FUZZ_DIR)/corpus/$$target -- \
	    -max_total_time=$(FUZZ_SECONDS) -max_len=1024 -len_control=0 -timeout=60 \
	    -dict=fuzz/dictionary -print_final_stats=1; \
	done

lint-fuzz test-fuzz: export RUSTFLAGS += --cfg fuzzing
lint-fuzz test-fuzz: export CARGO_TARGET_DIR := $(FUZZ_DIR)
lint-fuzz:
	$(CARGO) fmt --manifest-path fuzz/Cargo.toml --check
	$(CARGO) clippy --locked $(FUZZED_CRATES) -- -D warnings
	$(CARGO) clippy --manifest-path fuzz/Cargo.toml --no-default-features -- -D warnings
	$(CARGO) clippy --manifest-path fuzz/Cargo.toml --no-default-features --lib --profile test -- -D warnings

# Seeded scripts, which fail if the hostile peer no longer speaks the engine's wire format.
test-fuzz:
	$(CARGO) test --locked --manifest-path fuzz/Cargo.toml --no-default-features --lib
