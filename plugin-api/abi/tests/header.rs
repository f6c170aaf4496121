//! Keeps `include/weft_net.h` equal to the Rust types.

use cbindgen::{Builder, Config, DocumentationStyle, ItemType, Language, RenameRule, Style};

const PREAMBLE: &str = "\
/* NCCL's net plugin interface, versions 6 to 12. A plugin exports each table WeftNetVn as the data
 * symbol ncclNetPlugin_vn, and may export WeftCollNetVn as ncclCollNetPlugin_vn. Members have the
 * names that they have in NCCL.
 *
 * Generated from plugin-api/abi by `make generate`. SPDX-License-Identifier: Apache-2.0 OR MIT */
#ifndef WEFT_NET_H
#define WEFT_NET_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern \"C\" {
#endif

";

const POSTAMBLE: &str = "
#ifdef __cplusplus
}
#endif

#endif
";

/// Constants and types take different prefixes, so each is generated in a pass of its own.
fn declarations(prefix: &str, item_types: Vec<ItemType>) -> String {
    let mut config = Config {
        language: Language::C,
        style: Style::Type,
        documentation_style: DocumentationStyle::C99,
        no_includes: true,
        usize_is_size_t: true,
        ..Config::default()
    };
    config.structure.rename_fields = RenameRule::CamelCase;
    config.export.prefix = Some(prefix.into());
    config.export.item_types = item_types;
    config.export.include = (6..=12).map(|version| format!("NetV{version}")).collect();
    config.export.include.extend(["CollNetV11".into(), "CollNetV12".into()]);
    let source = weft_testing::root().join("plugin-api/abi/src/lib.rs");
    let mut text = Vec::new();
    Builder::new().with_config(config).with_src(source).generate().unwrap().write(&mut text);
    String::from_utf8(text).unwrap()
}

#[test]
fn generated_header_is_current() {
    let constants = declarations("WEFT_", vec![ItemType::Constants]);
    let types = declarations("Weft", vec![ItemType::Structs, ItemType::Typedefs]);
    // Array lengths name constants, which got the other prefix.
    let types = types.replace("[Weft", "[WEFT_");
    let header = format!("{PREAMBLE}{constants}\n{types}{POSTAMBLE}");
    weft_testing::assert_generated("include/weft_net.h", &header);
}
