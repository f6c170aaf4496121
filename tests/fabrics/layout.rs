//! The checked-in bindings against the system's headers. A Rust program prints what the bindings
//! say as C assertions, which the C compiler then checks.

use crate::succeed;
use std::fs;
use std::path::Path;
use std::process::Command;

/// Statements that print one assertion for each size, field and constant in `bindings`.
fn printers(bindings: &str) -> Vec<String> {
    let print = |c: String, rust: String| {
        format!(r#"println!("_Static_assert(({c}) == {{}}LL, \"{c}\");", {rust});"#)
    };
    let (mut statements, mut within) = (Vec::new(), None);
    for line in bindings.lines() {
        let words: Vec<_> = line.split([' ', ':']).filter(|word| !word.is_empty()).collect();
        match (&words[..], &within) {
            (["pub", "const", name, ..], _) => {
                statements.push(print(name.to_string(), format!("sys::{name}")));
            }
            (["pub", "struct", name, "{"], _) if !name.contains("__") => {
                let c =
                    if name.ends_with("_t") { name.to_string() } else { format!("struct {name}") };
                within = Some((*name, c));
            }
            (["pub", field, ..], Some((name, c))) if !field.starts_with('_') => {
                let member = field.trim_end_matches('_');
                let offset = format!("std::mem::offset_of!(sys::{name}, {field})");
                let size = format!("size_of_field(|it: &sys::{name}| &it.{field})");
                statements.push(print(format!("offsetof({c}, {member})"), offset));
                statements.push(print(format!("sizeof((({c} *)0)->{member})"), size));
                statements.push(print(format!("sizeof({c})"), format!("size_of::<sys::{name}>()")));
            }
            (["}"], _) => within = None,
            _ => {}
        }
    }
    statements
}

/// `module` is the root file of the bindings. All the files beside a `mod.rs` belong to it.
fn agrees(transport: &str, module: &str, headers: &[&str]) {
    let bindings = weft_testing::root().join(format!("transports/{transport}/src/{module}"));
    let mut files = vec![bindings.clone()];
    if bindings.ends_with("mod.rs") {
        let folder = fs::read_dir(bindings.parent().unwrap()).unwrap();
        files = folder.map(|entry| entry.unwrap().path()).collect();
    }
    let text: String = files.iter().map(|file| fs::read_to_string(file).unwrap()).collect();
    let statements = printers(&text);
    assert!(statements.len() > 300, "only {} checks were found", statements.len());
    let file =
        |suffix| Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{transport}_layout{suffix}"));
    let program = format!(
        "#[path = {bindings:?}] mod sys;
         fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {{ size_of::<F>() }}
         fn main() {{ {} }}",
        statements.join("\n")
    );
    fs::write(file(".rs"), program).unwrap();
    succeed(Command::new("rustc").arg("--edition=2024").arg(file(".rs")).arg("-o").arg(file("")));
    let includes: String = headers.iter().map(|header| format!("#include <{header}>\n")).collect();
    let assertions = succeed(Command::new("env").args(weft_testing::emulator()).arg(file("")));
    fs::write(file(".c"), includes + &assertions).unwrap();
    succeed(Command::new("cc").args(["-fsyntax-only", "-Wall", "-Werror"]).arg(file(".c")));
}

#[test]
fn libfabric_bindings_match_the_headers() {
    let headers =
        ["stddef.h", "rdma/fi_cm.h", "rdma/fi_ext.h", "rdma/fi_rma.h", "rdma/fi_tagged.h"];
    agrees("libfabric", "sys/mod.rs", &headers);
}

#[test]
fn ucx_bindings_match_the_headers() {
    agrees("ucx", "sys.rs", &["stddef.h", "ucp/api/ucp.h", "uct/api/uct.h"]);
}
