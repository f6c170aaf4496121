CARGO ?= cargo
# Or debug.
PROFILE ?= release
BUILT := $(or $(CARGO_TARGET_DIR),target)/$(PROFILE)/$(subst -,_,$(notdir $(PLUGIN)))

# Cargo knows what is stale, and cannot write the file name that NCCL looks for.
.PHONY: $(PLUGIN)
$(PLUGIN):
	$(CARGO) build --profile $(PROFILE:debug=dev)
	install -D --compare -m 755 $(BUILT) $@
