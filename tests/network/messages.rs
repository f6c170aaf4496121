//! Sizes, from none to too many.

use crate::{MIXED, Node, SHORT_PIECES, WORKERS, lend_pages};
use weft_conformance::Pages;
use weft_core::transport::Buffer;
use weft_core::{Env, ErrorKind, Report, fabric::Fabric};
use weft_engine::{Engine, Simulation};
use weft_tcp::Tcp;
use weft_testing::hosts::{Host, isolated};
use weft_testing::traffic::{Place, Traffic, connect, finish, lend, until};

#[test]
fn hosts_with_different_settings_agree() {
    isolated(|| {
        let few = [("WEFT_TCP_WORKERS", "0"), ("WEFT_TCP_EAGER_LIMIT", "0")];
        let many = [
            ("WEFT_TCP_WORKERS", "3"),
            ("WEFT_TCP_STREAMS", "16"),
            ("WEFT_TCP_EAGER_LIMIT", "64K"),
            ("WEFT_TCP_CHUNK", "5000"),
            ("WEFT_TCP_INLINE_LIMIT", "0"),
        ];
        let copying = [few[0], ("WEFT_TCP_ZERO_COPY", "off")];
        let (all, hosts) = ([&few[..], &many, &copying, SHORT_PIECES], Host::pair(1));
        for (left, right) in all.into_iter().flat_map(|left| all.map(|right| (left, right))) {
            let (a, b) = (Node::open(&hosts[0], left), Node::open(&hosts[1], right));
            a.traffic_to(&b, MIXED).deliver(64).unwrap();
        }
    });
}

#[test]
fn a_message_of_one_gibibyte_arrives_whole() {
    isolated(|| {
        const LEN: usize = 1 << 30;
        let ([a, b], [source, room]) =
            (Node::pair(1, WORKERS), [0; 2].map(|_| Pages::new(LEN).unwrap()));
        let (sender, receiver) = connect(a.on(0), b.on(0)).unwrap();
        // SAFETY: the pages outlive the ends, and are touched only while no request is pending.
        unsafe {
            // Untouched pages cost no memory, so only some get a mark.
            for at in (0..LEN).step_by(1_000_003).chain([LEN - 1]) {
                source.at(at, 1).write(at as u8 | 1);
            }
            let receive = receiver.receive(&[lend_pages(&room, LEN)]).unwrap().unwrap();
            let send = until(|| sender.send(&lend_pages(&source, LEN))).unwrap();
            assert_eq!(
                [finish(&*sender, send).unwrap(), finish(&*receiver, receive).unwrap()],
                [LEN; 2]
            );
            assert!(source.bytes(0, LEN) == room.bytes(0, LEN));
        }
    });
}

#[test]
fn an_oversize_send_names_both_sizes_and_the_peer_and_writes_nothing() {
    isolated(|| {
        let [a, b] = Node::pair(1, WORKERS);
        for (len, capacity) in [(1 << 20, 64 << 10), (8192, 4096)] {
            let [source, room] = [0; 2].map(|_| Pages::new(len).unwrap());
            let (sender, receiver) = connect(a.on(0), b.on(0)).unwrap();
            // SAFETY: the pages outlive the ends, and the source is filled before it is lent.
            let receive = unsafe {
                source.bytes(0, len).fill(1);
                let receive = receiver.receive(&[lend_pages(&room, capacity)]).unwrap().unwrap();
                let _ = until(|| sender.send(&lend_pages(&source, len)));
                receive
            };
            let error = finish(&*receiver, receive).unwrap_err();
            let parts =
                [format!("of {len} bytes"), format!("of {capacity} bytes"), "10.77.0.1".into()];
            assert!(
                error.kind() == ErrorKind::Usage
                    && parts.iter().all(|part| error.to_string().contains(part)),
                "{error:?}"
            );
            // SAFETY: the receive has failed.
            assert!(!unsafe { room.bytes(0, len) }.contains(&1));
        }
    });
}

#[test]
fn sizes_beyond_an_int_are_refused_and_the_connection_goes_on() {
    isolated(|| {
        let [a, b] = Node::pair(1, WORKERS);
        let mut traffic = a.traffic_to(&b, MIXED);
        for len in [1 << 31, (1 << 32) + 1] {
            // SAFETY: a refused buffer is not read.
            let error =
                unsafe { traffic.sender.send(&Buffer { len, ..lend(&mut [0]) }) }.unwrap_err();
            assert!(
                error.to_string().contains(&format!("{len} bytes exceeds the limit of 2147483647")),
                "{error}"
            );
        }
        traffic.deliver(8).unwrap();
    });
}

#[test]
fn counters_cross_the_limits_of_narrower_integers() {
    isolated(|| {
        let (host, env) = (Host::alone(), Env::default().with("WEFT_TCP_WORKERS", 2));
        for bits in [16, 31, 32] {
            host.enter();
            let simulation = Simulation { clock: None, first_sequence: (1 << bits) - 5 };
            let engine = Engine::simulated(
                Tcp::open(&env, &mut Report::default()).unwrap(),
                &env,
                simulation,
            )
            .unwrap();
            let place = Place(&host, &engine, 0);
            Traffic::new(place, place, MIXED).unwrap().deliver(32).unwrap();
        }
    });
}
