ARM64 := $(TARGET)/arm64

.PHONY: test-arm64

test-arm64: deps $(ARM64)/toolchain/installed
	tools/install-packages tools/arm64/deb-tools.txt
	CARGO='$(CARGO)' tools/arm64/test $(ARM64)/toolchain $(ARM64)

$(ARM64)/toolchain/installed: tools/arm64/conda-tools.txt
	tools/conda-environment $< $(@D)
	touch $@
