//! When links compress. These count bytes, and leave speed to the benchmarks.

use crate::encryption::key_file;
use crate::{NO_WORKERS, Node, WORKERS};
use weft_conformance::Pattern;
use weft_testing::hosts::isolated;

const MESSAGE: usize = 256 << 10;
const MESSAGES: usize = 40;

/// The bytes on the wire for each byte of payload, once the link has had time to decide.
fn wire_share(settings: &[(&str, &str)], rate: Option<&str>, message: usize) -> f64 {
    let [a, b] = Node::pair(1, settings);
    rate.inspect(|rate| a.host.shape("rail0", rate));
    let (mut traffic, messages) = (a.traffic_to(&b, &[message]), MESSAGES * MESSAGE / message);
    traffic.deliver(messages).unwrap();
    let before = a.host.sent_bytes("rail0");
    traffic.deliver(messages).unwrap();
    (a.host.sent_bytes("rail0") - before) as f64 / (messages * message) as f64
}

#[test]
fn a_slow_link_compresses_on_every_kind_of_socket() {
    isolated(|| {
        Pattern::make_all_compressible();
        for (settings, message) in [
            (WORKERS, MESSAGE),
            (NO_WORKERS, MESSAGE),
            (NO_WORKERS, 32 << 10),
            (&[("WEFT_TCP_STREAMS", "0")], MESSAGE),
        ] {
            let share = wire_share(settings, Some("100mbit"), message);
            assert!(share < 0.8, "{share} with {settings:?} and messages of {message}");
        }
    });
}

#[test]
fn the_setting_and_a_key_overrule_the_link() {
    isolated(|| {
        Pattern::make_all_compressible();
        let key = key_file('a');
        let [on, off] = ["on", "off"].map(|choice| ("WEFT_COMPRESSION", choice));
        let key = ("WEFT_KEY_FILE", &*key);
        for (settings, rate, compresses) in [
            (&[on][..], None, true),
            (&[off], Some("200mbit"), false),
            (&[key], Some("200mbit"), false),
            (&[key, on], None, true),
        ] {
            let share = wire_share(settings, rate, MESSAGE);
            assert!(if compresses { share < 0.8 } else { share >= 1.0 }, "{share}: {settings:?}");
        }
    });
}

/// One thread drives both ends, so bytes wait for the receiver and never for the network.
#[test]
fn a_link_that_keeps_up_is_left_alone() {
    isolated(|| {
        Pattern::make_all_compressible();
        let share = wire_share(NO_WORKERS, None, MESSAGE);
        assert!(share > 0.95, "{share}");
    });
}
