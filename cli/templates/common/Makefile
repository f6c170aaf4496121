PLUGIN := build/libnccl-net-acme.so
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

@BUILD@
