# The vendor kit: the static archive for C, and the crates for Rust.
.PHONY: kit crates

KIT := dist/lib/libweft-kit.a
KIT_RAW := $(TARGET)/release/libweft_kit_c.a
KIT_SYMBOLS := $(addprefix ncclNetPlugin_v,6 7 8 9 10 11 12) \
	$(shell grep -oP '^\w+ \Kweft_kit_\w+' include/weft_kit.h)
KIT_VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
VENDOR_CRATES := abi conformance core engine export foreign kit metrics sim

# Cargo's archive holds all of the standard library, with its symbols global. One object with only
# what the kit reaches is far smaller, and cannot clash with a vendor's other libraries.
kit:
	$(CARGO) rustc --release --locked --package nccl-weft-kit-c --lib --crate-type staticlib
	$(LD) --relocatable --gc-sections --force-group-allocation --strip-debug \
		$(addprefix --require-defined=,$(KIT_SYMBOLS)) -o $(TARGET)/weft-kit.o $(KIT_RAW)
	objcopy --strip-unneeded --remove-section=.llvmbc --remove-section=.llvmcmd \
		$(addprefix --keep-global-symbol=,$(KIT_SYMBOLS)) $(TARGET)/weft-kit.o
	$(AR) rcsD $(TARGET)/libweft-kit.a $(TARGET)/weft-kit.o
	install -D --compare -m 644 $(TARGET)/libweft-kit.a $(KIT)
	install -D --compare -m 644 plugin-api/c/weft-kit.map dist/lib/weft-kit.map
	mkdir -p dist/lib/pkgconfig
	sed 's|@libdir@|$${pcfiledir}/..|; s|@includedir@|$${pcfiledir}/../../../include|; s|@version@|$(KIT_VERSION)|' \
		plugin-api/c/weft-kit.pc.in >dist/lib/pkgconfig/weft-kit.pc

# Packs each crate, and builds it from what was packed.
crates:
	$(CARGO) package --locked --allow-dirty $(addprefix --package nccl-weft-,$(VENDOR_CRATES))
