
# The kit needs Rust 1.94, which usually comes from rustup, and debhelper hides the real HOME.
export CARGO_HOME := $(or $(CARGO_HOME),$(HOME)/.cargo)
export RUSTUP_HOME := $(or $(RUSTUP_HOME),$(HOME)/.rustup)
