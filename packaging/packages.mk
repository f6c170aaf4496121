# Installing, and the packages. docs/installing.md describes each target.

VERSION := $(shell sed -n 's/^version = "\(.*\)"$$/\1/p' Cargo.toml)
PACKAGES := dist/packages

PREFIX = /usr/local
BINDIR = $(PREFIX)/bin
LIBDIR = $(PREFIX)/lib
INCLUDEDIR = $(PREFIX)/include
DATADIR = $(PREFIX)/share
DOCDIR = $(DATADIR)/doc/weft
CMAKEDIR = $(LIBDIR)/cmake/Weft

.PHONY: install install-library install-program install-kit deb wheel conda verify-packages

# The binaries hold other people's crates, whose licences ask that their notices go along.
NOTICES := dist/share/third-party-licenses.txt
all: $(NOTICES)
$(NOTICES): Cargo.lock tools/third-party-licenses
	mkdir -p $(@D)
	CARGO='$(CARGO)' tools/third-party-licenses >$@.new
	mv $@.new $@

# `sudo make install` rarely has Cargo on its path, and then installs what `make` left in dist/.
built = $(if $(shell command -v $(CARGO)),$(1))

relative = $(shell realpath --canonicalize-missing --no-symlinks --relative-to='$(1)' '$(2)')

# $(call configure,TEMPLATE,FILE) installs a template with its @names@ filled in.
configure = sed -e 's|@version@|$(VERSION)|g' -e 's|@prefix@|$(PREFIX)|g' \
	-e 's|@libdir@|$(LIBDIR)|g' -e 's|@includedir@|$(INCLUDEDIR)|g' \
	-e 's|@cmake_to_libdir@|$(call relative,$(CMAKEDIR),$(LIBDIR))|g' \
	-e 's|@cmake_to_includedir@|$(call relative,$(CMAKEDIR),$(INCLUDEDIR))|g' \
	$(1) | install -D -m 644 /dev/stdin '$(DESTDIR)$(2)'

install: install-library install-program install-kit

# `install` unlinks a library before it writes the new one, so running jobs keep theirs.
install-library: $(call built,library collectives $(NOTICES))
	install -D -m 755 -t '$(DESTDIR)$(LIBDIR)' $(LIBRARY)
	ln -sf $(notdir $(LIBRARY)) '$(DESTDIR)$(LIBDIR)/$(RCCL_NAME)'
	install -m 755 dist/lib/libweft.so '$(DESTDIR)$(LIBDIR)/libweft.so.$(VERSION)'
	ln -sf libweft.so.$(VERSION) '$(DESTDIR)$(LIBDIR)/libweft.so.0'
	ln -sf libweft.so.0 '$(DESTDIR)$(LIBDIR)/libweft.so'
	install -D -m 644 -t '$(DESTDIR)$(INCLUDEDIR)' dist/include/weft.h include/weft_net.h
	install -D -m 644 -t '$(DESTDIR)$(DOCDIR)' LICENSE-APACHE LICENSE-MIT $(NOTICES)
	$(call configure,packaging/weft.pc.in,$(LIBDIR)/pkgconfig/weft.pc)
	$(call configure,packaging/cmake/WeftConfig.cmake.in,$(CMAKEDIR)/WeftConfig.cmake)
	$(call configure,packaging/cmake/WeftConfigVersion.cmake.in,$(CMAKEDIR)/WeftConfigVersion.cmake)

install-program: $(call built,program)
	install -D -m 755 -t '$(DESTDIR)$(BINDIR)' $(PROGRAM)
	umask 022 && $(PROGRAM) man '$(DESTDIR)$(DATADIR)/man/man1'
	$(call printed,completions bash,bash-completion/completions/weft)
	$(call printed,completions fish,fish/vendor_completions.d/weft.fish)
	$(call printed,completions zsh,zsh/site-functions/_weft)

# $(call printed,ARGUMENTS,FILE) installs what the program prints.
printed = text=$$($(PROGRAM) $(1)) && printf '%s\n' "$$text" | \
	install -D -m 644 /dev/stdin '$(DESTDIR)$(DATADIR)/$(2)'

install-kit: $(call built,kit)
	install -D -m 644 -t '$(DESTDIR)$(LIBDIR)' dist/lib/libweft-kit.a plugin-api/c/weft-kit.map
	install -D -m 644 -t '$(DESTDIR)$(INCLUDEDIR)' include/weft_kit.h
	$(call configure,plugin-api/c/weft-kit.pc.in,$(LIBDIR)/pkgconfig/weft-kit.pc)

# dpkg-buildpackage writes beside and inside its source, so it gets a copy, with dist/ built already.
deb: all
	tools/install-packages packaging/deb-tools.txt
	rm -rf $(TARGET)/deb
	tools/copy-source $(TARGET)/deb/nccl-weft
	mkdir -p $(PACKAGES) $(TARGET)/deb/nccl-weft/dist
	cp -a dist/bin dist/include dist/lib dist/share $(TARGET)/deb/nccl-weft/dist
	cd $(TARGET)/deb/nccl-weft && env -u MAKEFLAGS -u MAKELEVEL \
		dpkg-buildpackage --build=binary --no-sign --build-profiles=pkg.nccl-weft.prebuilt
	cp $(TARGET)/deb/*.deb $(PACKAGES)

WHEEL_GLIBC = 2.28
WHEEL_TOOLS := $(TARGET)/wheel-tools

wheel: $(WHEEL_TOOLS)/installed
	PATH=$(WHEEL_TOOLS)/bin:$$PATH WHEEL_GLIBC=$(WHEEL_GLIBC) \
		python -m build --wheel --no-isolation --outdir $(PACKAGES)

$(WHEEL_TOOLS)/installed: packaging/wheel/requirements.txt
	python3 -m venv $(WHEEL_TOOLS)
	$(WHEEL_TOOLS)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

CONDA_TOOLS := $(TARGET)/conda-tools

conda: $(CONDA_TOOLS)/installed
	rm -rf $(TARGET)/conda/source
	tools/copy-source $(TARGET)/conda/source
	PATH=$(CONDA_TOOLS)/bin:$$PATH rattler-build build --recipe $(TARGET)/conda/source/packaging/conda \
		--channel conda-forge --output-dir $(TARGET)/conda/output
	install -D -m 644 -t $(PACKAGES) $(TARGET)/conda/output/linux-*/nccl-weft-$(VERSION)-*.conda

$(CONDA_TOOLS)/installed: packaging/conda-tools.txt
	tools/conda-environment $< $(CONDA_TOOLS)
	touch $@

# Builds each package, installs it outside the checkout and moves data through it. ROUTES picks some.
verify-packages:
	tests/packages/verify $(ROUTES)
