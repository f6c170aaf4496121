//! `weft new` itself.

use super::{generate, tool};
use crate::support::{assert_says, clean, list, run, weft};
use std::fs;

#[test]
fn a_bad_name_is_explained_and_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let spelling = ["", "Acme", "2fast", "a_b", "a--b", "a-", "../a", "a/b", "a b", "é", "."];
    let others = [("thirteen-long", "at most 12"), ("weft", "already"), ("tcp", "already")];
    for (name, advice) in spelling.map(|name| (name, "use a to z")).into_iter().chain(others) {
        let ran = run(weft("new --lang c").arg(name).current_dir(&folder)).exits(2);
        assert_says(&ran.stderr, &[advice]);
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn whatever_has_the_name_already_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let makefile = generate(folder.path(), "acme", "--lang c").join("Makefile");
    fs::write(&makefile, "edited").unwrap();
    fs::write(folder.path().join("file"), "kept").unwrap();
    for name in ["acme", "file"] {
        let ran = run(weft("new").arg(name).current_dir(&folder)).exits(2);
        assert_says(&ran.stderr, &[&format!("{name} exists already")]);
    }
    assert_eq!(fs::read_to_string(makefile).unwrap(), "edited");
    assert_eq!(fs::read_to_string(folder.path().join("file")).unwrap(), "kept");
}

#[test]
fn every_placeholder_is_filled() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["rust", "c"] {
        let mut new = weft(&format!("new {name} --json --lang {name}"));
        let answer = run(new.current_dir(&folder).env("DEBEMAIL", "net@example.org")).exits(0);
        let project = folder.path().join(name);
        for file in list(&answer.json()["files"]) {
            let text = fs::read_to_string(project.join(file.as_str().unwrap())).unwrap();
            let has_marker = text
                .split('@')
                .skip(1)
                .any(|on| on.bytes().take_while(u8::is_ascii_uppercase).count() > 1);
            assert!(!has_marker && !text.contains("acme") && !text.contains("ANCHOR"), "{text}");
        }
        let changelog = run(&mut tool("dpkg-parsechangelog", &project)).exits(0);
        assert_eq!(changelog.stderr, "");
        assert_says(&changelog.stdout, &["<net@example.org>", "Timestamp: "]);
    }
}

#[test]
fn the_rust_kit_is_a_path_or_a_git_url() {
    let folder = tempfile::tempdir().unwrap();
    // An installed program lies in no checkout.
    let installed = folder.path().join("installed");
    run(clean("cp").arg(weft_testing::program()).arg(&installed)).exits(0);
    let new =
        |arguments: &[&str]| run(clean(&installed).arg("new").args(arguments).current_dir(&folder));
    assert_says(&new(&["a"]).exits(2).stderr, &["--kit"]);
    assert_says(&new(&["a", "--kit", "."]).exits(2).stderr, &["has no plugin-api/kit"]);
    assert_says(&new(&["a", "--kit", ".", "--lang", "c"]).exits(2).stderr, &["is for Rust"]);

    let (root, url) = (weft_testing::root(), "https://example.org/acme/weft.git");
    let kit = root.join("plugin-api/kit").canonicalize().unwrap();
    for (name, given, key, expected) in [
        ("a", root.to_str().unwrap(), "path", kit.to_str().unwrap()),
        ("b", url, "source", &format!("git+{url}")),
    ] {
        new(&[name, "--kit", given]).exits(0);
        let mut cargo = tool("cargo", &folder.path().join(name));
        cargo.args(["metadata", "--offline", "--no-deps", "--format-version=1"]);
        let metadata = run(&mut cargo).exits(0).json();
        let dependencies = list(&metadata["packages"][0]["dependencies"]);
        let kit = dependencies.iter().find(|one| one["name"] == "nccl-weft-kit").unwrap();
        assert_eq!(kit[key], expected);
    }
}
