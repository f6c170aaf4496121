//! Keeps `include/weft.h` equal to the Rust functions.

use cbindgen::{Builder, Config, DocumentationStyle, Language};

const PREAMBLE: &str = "\
/* Weft's collectives: NCCL's operations on host or CUDA memory, with no NCCL. Link with -lweft.
 *
 * Every rank makes the same collective calls in the same order. Unlike NCCL's, a call returns only
 * when this rank's part is done. With weftCuda, it first waits for the work on `stream`, and runs
 * its kernels there. After any error but weftInvalidArgument, destroy the communicator.
 *
 * Each pointer must be valid for what its function describes, and used by nothing else until the
 * function returns. A null pointer where one is needed is an error.
 *
 * Generated from collectives/capi by `make generate`. SPDX-License-Identifier: Apache-2.0 OR MIT */";

#[test]
fn generated_header_is_current() {
    let config = Config {
        language: Language::C,
        header: Some(PREAMBLE.into()),
        include_guard: Some("WEFT_H".into()),
        no_includes: true,
        sys_includes: vec!["stddef.h".into()],
        cpp_compat: true,
        usize_is_size_t: true,
        documentation_style: DocumentationStyle::C99,
        ..Config::default()
    };
    let source = weft_testing::root().join("collectives/capi/src/lib.rs");
    let mut text = Vec::new();
    Builder::new().with_config(config).with_src(source).generate().unwrap().write(&mut text);
    weft_testing::assert_generated("include/weft.h", &String::from_utf8(text).unwrap());
}
