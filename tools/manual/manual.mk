.PHONY: docs

MANUAL_TOOLS := $(TARGET)/manual-tools
DOCUMENTED_CRATES := collectives conformance core export kit

# Leaves dist/docs/html/index.html and dist/docs/weft.pdf.
docs: all $(MANUAL_TOOLS)/installed
	tools/install-packages tools/manual/deb-tools.txt
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc --locked --no-deps --lib \
		$(DOCUMENTED_CRATES:%=--package nccl-weft-%)
	PATH=$(MANUAL_TOOLS)/bin:$$PATH python3 tools/manual/build.py $(VERSION) $(TARGET)/doc

$(MANUAL_TOOLS)/installed: tools/manual/conda-tools.txt
	tools/conda-environment $< $(MANUAL_TOOLS)
	touch $@
