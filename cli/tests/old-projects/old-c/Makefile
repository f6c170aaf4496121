PLUGIN := build/libnccl-net-old-c.so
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

CFLAGS ?= -O2 -g
PKG_CONFIG ?= pkg-config

# The kit's flags export only NCCL's tables, and keep the library loaded while its threads run.
$(PLUGIN): $(wildcard src/*) Makefile
	@$(PKG_CONFIG) --exists weft-kit || { echo "weft-kit.pc is missing: install Weft's -dev \
	package, or add dist/lib/pkgconfig of a built checkout to PKG_CONFIG_PATH" >&2; exit 1; }
	mkdir -p $(@D)
	$(CC) -std=gnu11 -Wall -Wextra -Werror -fPIC -shared -Wl,-soname,$(@F) -o $@ $(CPPFLAGS) $(CFLAGS) \
		$(filter %.c,$^) $(LDFLAGS) $$($(PKG_CONFIG) --cflags --libs weft-kit)
