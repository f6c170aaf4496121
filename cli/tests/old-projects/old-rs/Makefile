PLUGIN := build/libnccl-net-old-rs.so
PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib

.PHONY: all test install clean

all: $(PLUGIN)

test: all
	tests/check $(PLUGIN)

install: all
	install -D -m 644 -t $(DESTDIR)$(LIBDIR) $(PLUGIN)

clean:
	rm -rf build target

CARGO ?= cargo
# Or debug.
PROFILE ?= release
BUILT := $(or $(CARGO_TARGET_DIR),target)/$(PROFILE)/$(subst -,_,$(notdir $(PLUGIN)))

# Cargo knows what is stale, and cannot write the file name that NCCL looks for.
.PHONY: $(PLUGIN)
$(PLUGIN):
	$(CARGO) build --profile $(PROFILE:debug=dev)
	install -D --compare -m 755 $(BUILT) $@
