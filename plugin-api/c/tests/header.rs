//! Keeps `include/weft_kit.h` equal to the Rust types.

use cbindgen::{Builder, Config, DocumentationStyle, ItemType, Language, Style};

const PREAMBLE: &str = r#"/* Weft's kit for vendors who write in C or C++. Fill in a WeftKitFabric, name it with
 * WEFT_KIT_PLUGIN, and link with -shared and `pkg-config --libs weft-kit`. The result is an NCCL
 * net plugin. `weft new NAME --lang c` writes a whole project.
 *
 * Generated from plugin-api/c by `make generate`. SPDX-License-Identifier: Apache-2.0 OR MIT */
#ifndef WEFT_KIT_H
#define WEFT_KIT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

"#;

const POSTAMBLE: &str = r"
// Makes the constant WeftKitFabric `table` this library's plugin. The string literal `name` is the
// net name, which NCCL_NET selects. Use it once, at file scope.
#define WEFT_KIT_PLUGIN(name, table) \
  const char weft_kit_name[] = name; \
  const WeftKitFabric *const weft_kit_fabric = &(table)

// Defined by WEFT_KIT_PLUGIN.
extern const char weft_kit_name[];

// Defined by WEFT_KIT_PLUGIN.
extern const WeftKitFabric *const weft_kit_fabric;

#ifdef __cplusplus
}
#endif

#endif
";

/// Constants and types take different prefixes, so each is generated in a pass of its own.
fn declarations(prefix: &str, item_types: Vec<ItemType>) -> String {
    let mut config = Config {
        language: Language::C,
        style: Style::Both,
        documentation_style: DocumentationStyle::C99,
        no_includes: true,
        usize_is_size_t: true,
        ..Config::default()
    };
    config.export.prefix = Some(prefix.into());
    config.export.item_types = item_types;
    config.export.include = vec!["Fabric".into()];
    let source = weft_testing::root().join("plugin-api/c/src");
    let files = ["table.rs", "services.rs", "sockets.rs"].map(|file| source.join(file));
    let builder = files.into_iter().fold(Builder::new().with_config(config), Builder::with_src);
    let mut text = Vec::new();
    builder.generate().unwrap().write(&mut text);
    String::from_utf8(text).unwrap()
}

#[test]
fn generated_header_is_current() {
    let constants = declarations("WEFT_KIT_", vec![ItemType::Constants]);
    let items = vec![ItemType::OpaqueItems, ItemType::Structs, ItemType::Functions];
    // Array lengths name constants, which got the other prefix.
    let items = declarations("WeftKit", items).replace("[WeftKit", "[WEFT_KIT_");
    let items = items.replace("struct WeftKit", "WeftKit").replace("typedef W", "typedef struct W");
    let header = format!("{PREAMBLE}{constants}\n{items}{POSTAMBLE}");
    weft_testing::assert_generated("include/weft_kit.h", &header);
}
