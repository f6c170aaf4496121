//! Key files as people, editors and secret stores leave them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;
use weft_core::{Env, ErrorKind, Result};
use weft_encryption::{Initiator, Key, create_key_file, respond};

const SECRET: &str = "5f0c1d7e9a3b48c6d2e1f0a9b8c7d6e5f4a3b2c1d0e9f8a7b6c5d4e3f2a1b0c9";

fn load(path: impl AsRef<Path>) -> Result<Key> {
    let env = Env::default().with("WEFT_KEY_FILE", path.as_ref().display());
    Key::from_env(&env).map(Option::unwrap)
}

fn write(folder: &TempDir, contents: impl AsRef<[u8]>, mode: u32) -> PathBuf {
    let path = folder.path().join("key");
    let _ = fs::remove_file(&path);
    fs::write(&path, contents).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
    path
}

fn agree(a: &Key, b: &Key) -> bool {
    respond(b, b"", &Initiator::start(a, b"").unwrap().1).is_ok()
}

#[track_caller]
fn assert_refused(path: impl AsRef<Path>, words: &str) {
    let error = load(path).unwrap_err();
    let text = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Usage);
    assert!(text.starts_with("WEFT_KEY_FILE") && text.contains(words), "{text}");
    assert!(text.contains("; ") && !text.contains(&SECRET[..8]), "{text}");
}

#[test]
fn a_new_file_is_private_and_random_and_replaces_nothing() {
    let folder = TempDir::new().unwrap();
    let [one, two, link] = ["one", "two", "link"].map(|name| folder.path().join(name));
    create_key_file(&one).and_then(|()| create_key_file(&two)).unwrap();
    assert_eq!(fs::metadata(&one).unwrap().permissions().mode() & 0o777, 0o600);
    let key = load(&one).unwrap();
    assert!(!agree(&key, &load(&two).unwrap()));
    assert_eq!(format!("{key:?}"), "Key(..)");

    symlink(folder.path().join("elsewhere"), &link).unwrap();
    assert!(create_key_file(&one).is_err() && create_key_file(&link).is_err());
    assert!(agree(&key, &load(&one).unwrap()));
}

#[test]
fn line_ends_spaces_and_encodings_do_not_change_the_key() {
    let folder = TempDir::new().unwrap();
    let clean = load(write(&folder, SECRET, 0o600)).unwrap();
    let (front, back) = SECRET.split_at(40);
    let marked = format!("\u{feff}{SECRET}\r\n");
    for contents in [
        format!("{SECRET}\n").into_bytes(),
        format!("\n  {SECRET}\t\r\n\r\n").into_bytes(),
        format!("{front}\r\n{back}\u{a0}").into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into_bytes(),
    ] {
        assert!(agree(&clean, &load(write(&folder, &contents, 0o600)).unwrap()), "{contents:?}");
    }
    assert!(!agree(&clean, &load(write(&folder, format!("{SECRET}0"), 0o600)).unwrap()));
}

#[test]
fn every_byte_of_a_binary_secret_counts() {
    let key = |last| Key::from_secret(&[&[0xff, 0xfe][..], &[0x9c; 29], &[last]].concat()).unwrap();
    assert!(agree(&key(b'\n'), &key(b'\n')) && !agree(&key(b'\n'), &key(b' ')));
}

#[test]
fn a_kubernetes_secret_is_a_link_to_a_file_that_its_group_reads() {
    let folder = TempDir::new().unwrap();
    let link = folder.path().join("link");
    symlink(write(&folder, SECRET, 0o440), &link).unwrap();
    load(link).unwrap();
}

#[test]
fn each_unfit_file_is_refused_with_a_next_step() {
    let folder = TempDir::new().unwrap();
    assert_refused(folder.path().join("missing"), "No such file");
    assert_refused(folder.path(), "directory");
    assert_refused("/dev/zero", "device");
    assert_refused(write(&folder, "", 0o600), "too short");
    assert_refused(write(&folder, format!("{}\r\n", &SECRET[..31]), 0o600), "too short");
    assert_refused(write(&folder, SECRET.repeat(100), 0o600), "more than 4096 bytes");
    assert_refused(write(&folder, SECRET, 0o644), "chmod 600");
    assert_refused(write(&folder, SECRET, 0o602), "chmod 600");
    let fifo = folder.path().join("fifo");
    assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    assert_refused(fifo, "pipe");
}

#[test]
fn only_an_absent_variable_means_no_key() {
    assert!(Key::from_env(&Env::default()).unwrap().is_none());
    assert_refused("", "empty");
    assert_refused("\"\"\r", "empty");
    assert_refused("auto", "No such file");
}

#[test]
fn a_key_given_in_place_of_its_path_is_not_repeated() {
    assert_refused(SECRET, "looks like a key");
}
