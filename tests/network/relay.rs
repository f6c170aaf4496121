//! A host in the middle that forwards eight ports, and can reset what it forwards.

use crate::Node;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use weft_sim::Rng;
use weft_testing::hosts::Host;

const CAPTURED_BYTES: usize = 16 << 20;

pub struct Relay {
    forwarded: AtomicUsize,
    /// The first [`CAPTURED_BYTES`] that it has forwarded.
    capture: Mutex<Vec<u8>>,
    resets_left: AtomicUsize,
    rng: Mutex<Rng>,
}

impl Relay {
    /// Two nodes with no route between them. The second is reached through the relay, which cuts
    /// connections at seeded offsets until it has done so `resets` times.
    pub fn between_new_hosts(resets: usize, settings: &[(&str, &str)]) -> (Node, Node, Arc<Self>) {
        let [a, middle, b] = [0; 3].map(|_| Host::alone());
        a.cable("front", "10.77.0.1/24", &middle, "10.77.0.9/24");
        middle.cable("back", "10.77.1.9/24", &b, "10.77.1.2/24");
        let relay = Arc::new(Self {
            forwarded: 0.into(),
            capture: Mutex::default(),
            resets_left: resets.into(),
            rng: Rng(7).into(),
        });
        middle.enter();
        for port in 41_000..41_008 {
            let (listener, relay) =
                (TcpListener::bind(("10.77.0.9", port)).unwrap(), Arc::clone(&relay));
            thread::spawn(move || {
                listener.incoming().flatten().take(10_000).for_each(|front| relay.join(front, port))
            });
        }
        let hidden = [("WEFT_TCP_PORTS", "41000-41007"), ("WEFT_TCP_ADVERTISE", "10.77.0.9")];
        (Node::open(&a, settings), Node::open(&b, &[settings, &hidden].concat()), relay)
    }

    pub fn forwarded(&self) -> usize {
        self.forwarded.load(Relaxed)
    }

    pub fn capture(&self) -> Vec<u8> {
        self.capture.lock().unwrap().clone()
    }

    pub fn resets_left(&self) -> usize {
        self.resets_left.load(Relaxed)
    }

    fn join(self: &Arc<Self>, front: TcpStream, port: u16) {
        let Ok(back) = TcpStream::connect(("10.77.1.2", port)) else { return };
        let ends = Arc::new([front, back]);
        for from in 0..2 {
            let (relay, ends) = (Arc::clone(self), Arc::clone(&ends));
            let mut rng = self.rng.lock().unwrap();
            // Small budgets end inside a preamble or a header, large ones inside a payload.
            let scale = [1 << 12, 1 << 16, 1 << 20, 1 << 22][rng.below(4)];
            let budget = rng.below(scale);
            thread::spawn(move || relay.forward(&ends[from], &ends[1 - from], budget));
        }
    }

    fn forward(&self, mut from: &TcpStream, mut to: &TcpStream, mut budget: usize) {
        to.set_nodelay(true).unwrap();
        let mut bytes = vec![0; 64 << 10];
        while let Ok(len @ 1..) = from.read(&mut bytes) {
            if self.forwarded() < CAPTURED_BYTES {
                self.capture.lock().unwrap().extend(&bytes[..len]);
            }
            let cut = len > budget
                && self
                    .resets_left
                    .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1))
                    .is_ok();
            if to.write_all(&bytes[..if cut { budget } else { len }]).is_err() || cut {
                return [from, to].into_iter().for_each(reset);
            }
            budget = budget.saturating_sub(len);
            self.forwarded.fetch_add(len, Relaxed);
        }
        let _ = to.shutdown(Shutdown::Write);
    }
}

/// Sends a reset at once, and wakes any thread that waits on the stream.
pub fn reset(stream: &TcpStream) {
    let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; _] };
    // SAFETY: the pointer and length describe `nowhere`. Connecting to it dissolves the connection.
    unsafe { libc::connect(stream.as_raw_fd(), &nowhere, size_of_val(&nowhere) as _) };
}
