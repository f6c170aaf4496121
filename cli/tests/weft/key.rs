//! `weft key`, and what a key changes in the other commands.

use crate::doctor::{assert_finding, named};
use crate::support::*;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use tempfile::TempDir;
use weft_testing::hosts::{Host, isolated};

const QUICK: &str = "bench --time 20ms --rounds 1 -b 8 -e 8";

struct KeyFile {
    path: PathBuf,
    _folder: TempDir,
}

impl KeyFile {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("key");
        run(weft("key").arg(&path)).exits(0);
        Self { path, _folder: folder }
    }

    fn weft(&self, arguments: &str) -> Command {
        weft_with(Some(self), arguments)
    }
}

fn weft_with(key: Option<&KeyFile>, arguments: &str) -> Command {
    let mut command = weft(arguments);
    command.env("NCCL_SOCKET_IFNAME", "=lo").envs(key.map(|key| ("WEFT_KEY_FILE", &key.path)));
    command
}

#[test]
fn a_key_is_private_and_is_never_printed_or_replaced() {
    let folder = TempDir::new().unwrap();
    let write = |arguments| run(weft(arguments).current_dir(&folder));
    let (ran, path) = (write("key --json secret").exits(0), folder.path().join("secret"));
    assert_eq!(ran.json()["file"], path.to_str().unwrap());
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    let secret = fs::read_to_string(&path).unwrap();
    assert!(!(ran.stdout + &ran.stderr).contains(secret.trim()));

    assert_says(&write("key secret").exits(2).stderr, &["secret exists"]);
    assert_eq!(fs::read_to_string(&path).unwrap(), secret);
    assert_says(&write("key no/folder").exits(2).stderr, &["cannot create no/folder"]);
    assert_says(&write("key -").exits(2).stderr, &["name a file"]);
}

#[test]
fn every_command_that_would_use_a_bad_key_says_so_first() {
    let key = KeyFile::new();
    fs::set_permissions(&key.path, fs::Permissions::from_mode(0o644)).unwrap();
    let plugin = format!("check --plugin {}", weft_testing::library().display());
    for arguments in ["bench", "bench --listen 127.0.0.1:0", &plugin, "collective all-reduce"] {
        assert_says(&run(&mut key.weft(arguments)).exits(2).stderr, &["chmod 600"]);
    }
    let report = run(&mut key.weft("doctor --json")).exits(1).json();
    assert_finding(&report, "problem", &["WEFT_KEY_FILE=", "chmod 600"]);
}

#[test]
fn the_doctor_reports_the_key_and_the_transports_that_it_rules_out() {
    let report = run(&mut weft("doctor --json")).exits(0).json();
    assert_finding(&report, "note", &["encryption", "off"]);

    let key = KeyFile::new();
    let report = run(&mut key.weft("doctor --json")).exits(0).json();
    assert_finding(&report, "ok", &["encryption", key.path.to_str().unwrap()]);
    assert_eq!(named(&report["transports"], "tcp")["selected"], true);
    for transport in ["verbs", "libfabric", "ucx"] {
        assert_finding(&report, "unused", &[transport, "cannot encrypt"]);
    }

    let secret = fs::read_to_string(&key.path).unwrap();
    let ran = run(weft("doctor").env("WEFT_KEY_FILE", &secret)).exits(1);
    assert!(!(ran.stdout + &ran.stderr).contains(secret.trim()));
}

#[test]
fn the_doctor_finds_the_paths_between_two_hosts_with_a_key() {
    isolated(|| {
        let (key, [a, b]) = (KeyFile::new(), Host::pair(1));
        let mut listen = weft_at(&b, "doctor --listen 0");
        let (listener, port) = Running::listening(listen.env("WEFT_KEY_FILE", &key.path));
        let mut connect = weft_at(&a, &format!("doctor --json --connect 10.77.0.2:{port}"));
        let report = run(connect.env("WEFT_KEY_FILE", &key.path)).exits(0).json();
        let paths = list(&report["paths"]);
        assert!(paths.len() == 2 && paths.iter().all(|path| path["result"] == "ok"), "{paths:?}");
        listener.finish().exits(0);
    });
}

#[test]
fn a_transport_that_cannot_encrypt_is_an_error_and_nccl_gets_no_chance_to_fall_back() {
    let key = KeyFile::new();
    let words = ["WEFT_TRANSPORT=verbs", "cannot encrypt"];
    assert_says(&run(&mut key.weft("bench --transport verbs")).exits(2).stderr, &words);

    let mut plugin = key.weft(QUICK);
    plugin.arg("--plugin").arg(weft_testing::library()).env("WEFT_TRANSPORT", "verbs");
    // It loads, and then makes no connection.
    assert_says(&run(&mut plugin).exits(1).stderr, &words);
    assert_says(&run(plugin.env("NCCL_NET", "weft")).exits(2).stderr, &words);
}

#[test]
fn another_plugin_does_not_ignore_a_key_in_silence() {
    let key = KeyFile::new();
    let ran = run(key.weft(QUICK).arg("--plugin").arg(faulty()).env("FAULT", "")).exits(0);
    assert_says(&ran.stderr, &["WEFT_KEY_FILE is set", "may not encrypt"]);

    let mut of_kit = key.weft(QUICK);
    of_kit.arg("--plugin").arg(weft_testing::example_plugin("acme")).env("NCCL_NET", "acme");
    assert_says(&run(&mut of_kit).exits(2).stderr, &["this plugin cannot encrypt"]);
}

#[test]
fn a_listener_refuses_the_wrong_key_and_waits_for_the_right_one() {
    let (ours, theirs) = (KeyFile::new(), KeyFile::new());
    for (key, wrong, to_caller, to_listener) in [
        (Some(&ours), Some(&theirs), "the peer has another key", "the caller has another key"),
        (Some(&ours), None, "this process has none", "the caller has none"),
        (None, Some(&ours), "the peer has none", "the caller has a key"),
    ] {
        let (listener, port) =
            Running::listening(&mut weft_with(key, "bench --listen 127.0.0.1:0"));
        let connect = format!("{QUICK} --connect 127.0.0.1:{port}");
        assert_says(&run(&mut weft_with(wrong, &connect)).exits(2).stderr, &[to_caller]);
        run(&mut weft_with(key, &connect)).exits(0);
        assert_says(&listener.finish().exits(0).stderr, &["from 127.0.0.1", to_listener]);
    }
}

/// Runs a bench whose control channel passes through `relay`, which gets the caller's connection
/// and then the listener's. Returns the caller's end and what `relay` does.
fn relayed<T>(key: Option<&KeyFile>, relay: impl FnOnce(&TcpStream, &TcpStream) -> T) -> (Ran, T) {
    let (_listener, port) = Running::listening(&mut weft_with(key, "bench --listen 127.0.0.1:0"));
    let front = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect = format!("{QUICK} --connect {}", front.local_addr().unwrap());
    let caller = Running::start(&mut weft_with(key, &connect));
    let back = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let result = relay(&front.accept().unwrap().0, &back);
    (caller.finish(), result)
}

/// Copies until the end, and returns what passed.
fn copy(mut from: &TcpStream, mut to: &TcpStream) -> Vec<u8> {
    let (mut seen, mut bytes) = (Vec::new(), [0; 4096]);
    while let Ok(len @ 1..) = from.read(&mut bytes) {
        seen.extend(&bytes[..len]);
        let _ = to.write_all(&bytes[..len]);
    }
    let _ = to.shutdown(Shutdown::Write);
    seen
}

#[test]
fn a_capture_of_the_control_channel_is_readable_only_without_a_key() {
    for key in [None, Some(&KeyFile::new())] {
        let (ran, seen) = relayed(key, |front, back| {
            thread::scope(|scope| {
                let up = scope.spawn(|| copy(front, back));
                [copy(back, front), up.join().unwrap()]
            })
        });
        ran.exits(0);
        for seen in seen {
            assert_eq!(String::from_utf8_lossy(&seen).contains("{\"Ok\":"), key.is_none());
        }
    }
}

#[test]
fn a_line_slipped_in_behind_the_handshake_is_not_believed() {
    let (ran, ()) = relayed(Some(&KeyFile::new()), |front, back| {
        for (from, mut to, extra) in [(front, back, ""), (back, front, "{\"Err\":\"forged\"}\n")] {
            let mut line = String::new();
            BufReader::new(from).read_line(&mut line).unwrap();
            to.write_all((line + extra).as_bytes()).unwrap();
        }
        let _ = io::copy(&mut { front }, &mut io::sink());
    });
    assert_says(&ran.exits(1).stderr, &["unencrypted bytes follow the handshake"]);
}

#[test]
fn local_ranks_meet_under_a_key() {
    run(&mut KeyFile::new().weft("collective all-reduce --ranks 3 -b 8 -e 8")).exits(0);
}

#[test]
fn with_a_key_the_counters_are_served_only_on_loopback() {
    isolated(|| {
        let key = KeyFile::new();
        let refused = run(&mut key.weft("metrics --listen 0.0.0.0:0")).exits(2);
        assert_says(&refused.stderr, &["WEFT_KEY_FILE is set", "loopback"]);
        let (mut server, mut line) =
            (Running::start(&mut key.weft("metrics --listen 0")), String::new());
        BufReader::new(server.child().stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_says(&line, &["serving http://127.0.0.1:"]);
    });
}
