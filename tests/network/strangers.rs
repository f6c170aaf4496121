//! Our ports serve the real peer whoever else calls.

use crate::{MIXED, Node, WORKERS, relay};
use std::io::{Read, Write};
use std::net::TcpStream;
use weft_core::Qos;
use weft_core::transport::Transport;
use weft_sim::Rng;
use weft_testing::hosts::isolated;
use weft_testing::traffic::{PATIENCE, connect, until};

fn call(from: &Node, to: &Node) -> impl Fn() -> TcpStream + use<> {
    let (port, host) = (to.ports()[0], from.host.clone());
    move || {
        host.enter();
        TcpStream::connect(("10.77.0.2", port)).unwrap()
    }
}

#[test]
fn a_port_scan_does_not_disturb_a_listener() {
    isolated(|| {
        let [a, b] = Node::pair(1, WORKERS);
        let (mut listener, mut handle) = b.engine.listen(0).unwrap();
        let call = call(&a, &b);
        drop(call());
        let mut rude = call();
        rude.write_all(b"wtc").unwrap();
        relay::reset(&rude);
        let mut rng = Rng(1);
        for _ in 0..50 {
            let noise: Vec<u8> =
                b"wtcp4".iter().copied().chain((0..100).map(|_| rng.below(3) as u8)).collect();
            call().write_all(&noise).unwrap();
            assert!(listener.accept().unwrap().is_none());
        }
        let _sender = until(|| a.engine.connect(0, &mut handle, Qos::default())).unwrap();
        until(|| listener.accept()).unwrap();
    });
}

#[test]
fn silent_callers_and_a_web_probe_delay_nobody() {
    isolated(|| {
        // A connect that had to wait for the strangers' deadline would time out.
        let [a, b] = Node::pair(1, &[WORKERS[0], ("WEFT_TIMEOUT", "8")]);
        let _listening = b.engine.listen(0).unwrap();
        let call = call(&a, &b);
        // More than the listener holds at once.
        let _silent: Vec<_> = (0..300).map(|_| call()).collect();
        let mut probe = call();
        probe.write_all(b"GET / HTTP/1.1\r\n").unwrap();
        a.traffic_to(&b, MIXED).deliver(16).unwrap();
        probe.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(probe.read(&mut [0]).unwrap(), 0);
    });
}

#[test]
fn sockets_that_name_no_open_link_are_closed() {
    isolated(|| {
        let [a, b] = Node::pair(1, &[]);
        let (mut listener, _) = b.engine.listen(0).unwrap();
        let call = call(&a, &b);
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let (before, mut callers) = (descriptors(), Vec::new());
        for link in 0..420u128 {
            // A data stream or a probe connection.
            let purpose = [[1, 1], [2, 0]][link as usize % 2];
            let preamble = [&b"wtcp4"[..], &purpose, &link.to_le_bytes(), &[0; 57]].concat();
            let mut caller = call();
            caller.write_all(&preamble).unwrap();
            callers.push(caller);
            assert!(listener.accept().unwrap().is_none());
        }
        for caller in &mut callers {
            caller.set_read_timeout(Some(PATIENCE)).unwrap();
            assert_eq!(caller.read(&mut [0]).unwrap(), 0);
        }
        assert_eq!(descriptors() - before, callers.len());
        connect(a.on(0), b.on(0)).unwrap();
    });
}

#[test]
fn a_stale_handle_cannot_reach_the_next_owner_of_its_port() {
    isolated(|| {
        let settings = [("WEFT_TCP_PORTS", "41000")];
        let [a, earlier] = Node::pair(1, &settings);
        let (_, mut stale) = earlier.engine.listen(0).unwrap();
        let host = earlier.host.clone();
        drop(earlier);
        let b = Node::open(&host, &settings);
        let (mut listener, _) = b.engine.listen(0).unwrap();
        a.host.enter();
        let error = until(|| a.engine.connect(0, &mut stale, Qos::default())).err().unwrap();
        assert!(error.to_string().contains("does not know this connection"), "{error}");
        assert!(listener.accept().unwrap().is_none());
    });
}

#[test]
fn five_hundred_listeners_share_one_port() {
    isolated(|| {
        let [a, b] = Node::pair(1, &[]);
        b.host.sh("echo 20000 20063 >/proc/sys/net/ipv4/ip_local_port_range");
        let _listeners: Vec<_> = (0..500).map(|_| b.engine.listen(0).unwrap()).collect();
        assert_eq!(b.ports().len(), 1);
        connect(a.on(0), b.on(0)).unwrap();
    });
}
