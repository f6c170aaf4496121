//! The manual's generated tables, and the messages that it quotes.

use crate::read;
use std::process::Command;
use weft_collectives::{DataType, Operator};
use weft_testing::assert_generated;

const NOTICE: &str = "<!-- Generated from the source by `make generate`. -->";

/// The lines between the braces of the item that starts with `opening`.
fn body<'a>(source: &'a str, opening: &str) -> Option<impl Iterator<Item = &'a str> + use<'a>> {
    let (_, rest) = source.split_once(&format!("{opening} {{\n"))?;
    Some(rest.lines().take_while(|line| *line != "}").map(str::trim))
}

/// The names and types of a struct's fields.
fn fields<'a>(source: &'a str, name: &str) -> Option<Vec<(&'a str, &'a str)>> {
    let lines = body(source, &format!("pub struct {name}"))?;
    Some(lines.filter_map(|line| line.strip_prefix("pub ")?.split_once(": ")).collect())
}

/// The name of each variant of an enum, with its documentation.
fn variants<'a>(source: &'a str, name: &str) -> Vec<(&'a str, String)> {
    let (mut found, mut comment) = (Vec::new(), Vec::new());
    for line in body(source, &format!("pub enum {name}")).unwrap() {
        if let Some(text) = line.strip_prefix("/// ") {
            comment.push(text);
        } else if line.starts_with(char::is_uppercase) {
            let name = line.split(|c: char| !c.is_alphanumeric()).next().unwrap();
            found.push((name, std::mem::take(&mut comment).join(" ")));
        }
    }
    found
}

/// The members, as C spells them.
fn c_names<'a>(members: impl Iterator<Item = &'a (&'a str, &'a str)>) -> String {
    let spell = |(name, _): &(&str, &str)| {
        let mut words = name.split('_');
        let first = words.next().unwrap();
        let rest: String = words.map(|word| word[..1].to_uppercase() + &word[1..]).collect();
        format!("`{first}{rest}`")
    };
    members.map(spell).collect::<Vec<_>>().join(", ")
}

#[test]
fn generated_abi_page_is_current() {
    let (tables, structs) =
        (read("plugin-api/abi/src/tables.rs"), read("plugin-api/abi/src/structs.rs"));
    let mut page = format!(
        "# ABI versions\n\n{NOTICE}\n\n\
         The library exports one table for each version of NCCL's net interface, as the symbol\n\
         `ncclNetPlugin_vN`. NCCL binds the newest that it knows, and `weft check` with `--abi N` tests\n\
         any of them. `weft_net.h` has the layouts.\n\n\
         | Version | From NCCL | New members | Changed members | New device properties |\n\
         |---|---|---|---|---|\n"
    );
    let (mut old_members, mut old_properties) = (Vec::new(), Vec::new());
    for version in weft_foreign::ABI_VERSIONS {
        let members = fields(&tables, &format!("NetV{version}")).unwrap();
        let properties =
            fields(&structs, &format!("PropertiesV{version}")).unwrap_or(old_properties.clone());
        let (_, rest) =
            tables.split_once(&format!("_v{version}`, which NCCL binds from ")).unwrap();
        let (release, _) = rest.split_once(".\n").unwrap();
        let is_in = |old: &[(&str, &str)], name: &str| old.iter().any(|(known, _)| *known == name);
        let cells = [
            c_names(members.iter().filter(|(name, _)| !is_in(&old_members, name))),
            c_names(
                members.iter().filter(|m| is_in(&old_members, m.0) && !old_members.contains(m)),
            ),
            c_names(properties.iter().filter(|(name, _)| !is_in(&old_properties, name))),
        ];
        page += &format!("| v{version} | {release} | {} |\n", cells.join(" | "));
        (old_members, old_properties) = (members, properties);
    }
    let collnet = read("plugin-api/abi/src/collnet.rs");
    page += &format!(
        "\n## CollNet\n\n\
         For v11 and v12 the library also exports `ncclCollNetPlugin_vN`, whose members are {}.\n\
         `regMrDmaBuf`, `iallgather` and `ireducescatter` are null. [CollNet](collnet.md) says when the\n\
         table offers a device. A vendor's plugin has no such table.\n",
        c_names(fields(&collnet, "CollNetV12").unwrap().iter())
    );
    assert_generated("docs/abi.md", &page);
}

#[test]
fn generated_operations_page_is_current() {
    let source = read("collectives/src/call.rs");
    let mut page = format!(
        "# Operations and types\n\n{NOTICE}\n\n\
         What [Weft's collectives](collectives.md) do. A *block* is the call's count of elements.\n\n\
         ## Operations\n\n| Operation | Effect |\n|---|---|\n"
    );
    for (name, effect) in variants(&source, "Operation") {
        page += &format!("| `{name}` | {effect} |\n");
    }
    page += "\n## Operators\n\n| Operator | Number, as in NCCL | Result |\n|---|---|---|\n";
    let operators = Operator::ALL.iter().zip(variants(&source, "Operator"));
    for (number, (operator, (_, result))) in operators.enumerate() {
        page += &format!("| `{}` | {number} | {result} |\n", operator.name());
    }
    page += "\n## Types\n\n| Type | Number, as in NCCL | Bytes |\n|---|---|---|\n";
    for (number, datatype) in DataType::ALL.iter().enumerate() {
        page += &format!("| `{}` | {number} | {} |\n", datatype.name(), datatype.size());
    }
    assert_generated("docs/operations.md", &page);
}

#[test]
fn troubleshooting_quotes_only_messages_that_the_library_holds() {
    let library = Command::new("strings").arg(weft_testing::library()).output().unwrap().stdout;
    let library = String::from_utf8_lossy(&library);
    let page = read("docs/operators.md");
    let (_, ours) = page.split_once("### Weft does not start").unwrap();
    let quotes = ours.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next());
    let fragments: Vec<_> = quotes.flat_map(|quote| quote.split(" … ")).collect();
    assert!(fragments.len() > 20, "{fragments:?}");
    let stale: Vec<_> = fragments.iter().filter(|text| !library.contains(**text)).collect();
    assert!(stale.is_empty(), "docs/operators.md quotes what Weft no longer says: {stale:?}");
}
