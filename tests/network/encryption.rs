//! With a key, nothing shows on the wire, and nobody without it gets a link.

use crate::relay::Relay;
use crate::{MIXED, NO_WORKERS, Node, WORKERS};
use std::collections::HashSet;
use weft_conformance::Pattern;
use weft_core::transport::Transport;
use weft_core::{ErrorKind, Qos};
use weft_testing::assert_says;
use weft_testing::hosts::{Host, isolated};
use weft_testing::traffic::until;

pub fn key_file(digit: char) -> String {
    weft_testing::key_file(env!("CARGO_TARGET_TMPDIR"), digit)
}

#[test]
fn a_capture_shows_no_payload_and_no_name() {
    isolated(|| {
        // Every message is cut from one cycle, and this is longer than that.
        let mut payload = vec![0; 80_000];
        Pattern(0).write(&mut payload);
        let runs: HashSet<_> = payload.windows(12).collect();
        let name = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        let name = format!("{}:{}", name.trim(), std::process::id());
        let key = key_file('a');
        for (workers, has_key) in [(WORKERS, false), (WORKERS, true), (NO_WORKERS, true)] {
            let settings = [workers[0], ("WEFT_KEY_FILE", &key)];
            let (a, b, relay) = Relay::between_new_hosts(0, &settings[..1 + usize::from(has_key)]);
            a.traffic_to(&b, MIXED).deliver(2 * MIXED.len()).unwrap();
            let capture = relay.capture();
            assert!(capture.len() > 6 << 20);
            assert_eq!(capture.chunks(12).any(|run| runs.contains(run)), !has_key);
            assert_eq!(capture.windows(name.len()).any(|run| run == name.as_bytes()), !has_key);
        }
    });
}

#[test]
fn a_peer_with_another_key_or_none_is_refused_and_told_why() {
    isolated(|| {
        let (hosts, keys) = (Host::pair(2), ['a', 'b'].map(key_file));
        let open = |side: usize, key: Option<usize>| {
            let setting = key.map(|key| ("WEFT_KEY_FILE", &*keys[key]));
            Node::open(&hosts[side], setting.as_slice())
        };
        for (callers, listeners, words) in [
            (Some(0), Some(1), "the peer has another key"),
            (None, Some(1), "the peer has a key and this process has none"),
            (Some(0), None, "this process has a key and the peer has none"),
        ] {
            let (caller, callee) = (open(0, callers), open(1, listeners));
            let (mut listener, mut handle) = callee.engine.listen(0).unwrap();
            caller.host.enter();
            let error = until(|| caller.engine.connect(0, &mut handle, Qos::default()));
            let error = error.err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Usage, "{error}");
            assert_says(&error.to_string(), &["10.77.0.2", words, "WEFT_KEY_FILE"]);
            assert!(listener.accept().unwrap().is_none());
            open(0, listeners).traffic_to(&callee, MIXED).deliver(MIXED.len()).unwrap();
        }
    });
}

#[test]
fn encrypted_links_are_cut_at_any_byte_and_lose_nothing() {
    isolated(|| {
        let (a, b, relay) =
            Relay::between_new_hosts(60, &[WORKERS[0], ("WEFT_KEY_FILE", &key_file('a'))]);
        let mut traffic = a.traffic_to(&b, MIXED);
        traffic.run_until(|| relay.resets_left() == 0).unwrap();
        traffic.deliver(MIXED.len()).unwrap();
    });
}
