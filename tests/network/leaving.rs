//! Peers that close, die or stall, and callers that abandon their requests.

use crate::{MIXED, Node, Pages, WORKERS};
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};
use std::time::Duration;
use std::{io, thread};
use weft_core::transport::{Buffer, Handle, Receiver, Sender, Transport};
use weft_core::{ErrorKind, Memory, Qos, Result};
use weft_testing::hosts::{Host, isolated, rerun, role};
use weft_testing::traffic::{connect, finish, lend, until};

const SHORT_TIMEOUT: &[(&str, &str)] = &[WORKERS[0], ("WEFT_TIMEOUT", "2")];
const LARGE: usize = 64 << 20;
/// Keeps a transfer unfinished for seconds, however late the test gets to interrupt it.
const CRAWL: &str = "50mbit";

/// Another process with a connection in each direction, which takes one large message and then
/// sends a small one.
struct Peer {
    process: Child,
    /// Its network outlives it.
    _host: Host,
    sender: Box<dyn Sender>,
    receiver: Box<dyn Receiver>,
}

fn shake_hands(
    node: &impl Transport,
    mut input: impl Read,
    mut output: impl Write,
) -> Result<(Box<dyn Sender>, Box<dyn Receiver>)> {
    let ((mut listener, ours), mut theirs): (_, Handle) = (node.listen(0)?, [0; _]);
    output.write_all(&ours)?;
    input.read_exact(&mut theirs)?;
    Ok((until(|| node.connect(0, &mut theirs, Qos::default()))?, until(|| listener.accept())?))
}

impl Peer {
    /// In the peer's own process, this plays its part and never returns.
    fn start() -> (Node, Self) {
        if role().as_deref() == Some("peer") {
            let env = weft_core::Env::default().with("WEFT_TCP_WORKERS", 2).with("WEFT_TIMEOUT", 2);
            let engine =
                weft_engine::Engine::<weft_tcp::Tcp>::open(&env, &mut Default::default()).unwrap();
            let (sender, receiver) = shake_hands(&engine, io::stdin(), io::stderr()).unwrap();
            // SAFETY: the pages are never unmapped.
            unsafe {
                let request =
                    receiver.receive(&[lend(Pages::guarded(LARGE).bytes())]).unwrap().unwrap();
                // It may be stopped here for longer than `finish` waits. Its parent ends it.
                while receiver.test(request, &mut [0; _]).unwrap().is_none() {
                    thread::sleep(Duration::from_millis(1));
                }
                finish(
                    &*sender,
                    until(|| sender.send(&lend(Pages::guarded(4096).bytes()))).unwrap(),
                )
                .unwrap();
            }
            // It leaves without closing anything, as a process that calls `exit` does.
            std::process::exit(0);
        }
        let hosts = Host::pair(1);
        hosts[1].enter();
        let mut process = rerun(&[], "peer")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let node = Node::open(&hosts[0], SHORT_TIMEOUT);
        let (input, output) = (process.stderr.as_mut().unwrap(), process.stdin.as_mut().unwrap());
        let (sender, receiver) = shake_hands(&node.engine, input, output).unwrap();
        (node, Self { process, _host: hosts[1].clone(), sender, receiver })
    }

    fn signal(&self, signal: i32) {
        // SAFETY: the id is that of our own child, which has not been waited for.
        assert_eq!(unsafe { libc::kill(self.process.id() as i32, signal) }, 0);
    }

    fn post_receive(&self) -> weft_core::transport::Request {
        // SAFETY: the pages are never unmapped.
        unsafe { self.receiver.receive(&[lend(Pages::guarded(4096).bytes())]) }.unwrap().unwrap()
    }

    fn send_large(&self) -> Result<weft_core::transport::Request> {
        let buffer = lend(Pages::guarded(LARGE).bytes());
        // SAFETY: the pages are never unmapped.
        until(|| unsafe { self.sender.send(&buffer) })
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[test]
fn a_killed_peer_fails_both_directions_and_the_error_sticks() {
    isolated(|| {
        let (_node, peer) = Peer::start();
        let receive = peer.post_receive();
        peer.signal(libc::SIGKILL);
        let sent = peer.send_large().and_then(|request| finish(&*peer.sender, request));
        for error in [sent.unwrap_err(), finish(&*peer.receiver, receive).unwrap_err()] {
            let named = format!(":{} at 10.77.0.2:", peer.process.id());
            assert!(
                error.kind() == ErrorKind::Remote
                    && [&named, "is gone"].iter().all(|part| error.to_string().contains(part)),
                "{error}"
            );
        }
        assert!((0..100).all(|_| peer.receiver.test(receive, &mut [0; _]).is_err()));
    });
}

#[test]
fn a_stopped_peer_with_full_buffers_is_late_and_not_dead() {
    isolated(|| {
        let (node, mut peer) = Peer::start();
        node.host.shape("rail0", CRAWL);
        let (receive, send) = (peer.post_receive(), peer.send_large().unwrap());
        peer.signal(libc::SIGSTOP);
        node.host.shape("rail0", "1gbit");
        thread::sleep(crate::failover::outage(Duration::from_secs(5), Duration::from_secs(300)));
        assert!(peer.sender.test(send, &mut [0; _]).unwrap().is_none());
        peer.signal(libc::SIGCONT);
        assert_eq!(finish(&*peer.sender, send).unwrap(), LARGE);
        // Its last message is delivered although it has exited.
        assert!(peer.process.wait().unwrap().success());
        assert_eq!(finish(&*peer.receiver, receive).unwrap(), 4096);
    });
}

#[test]
fn a_job_can_ask_to_be_aborted_on_failure() {
    isolated(|| {
        if role().as_deref() != Some("victim") {
            let output = rerun(&["prlimit", "--core=0"], "victim").output().unwrap();
            return assert_eq!(output.status.signal(), Some(libc::SIGABRT));
        }
        let [a, b] = Node::pair(1, &[("WEFT_ABORT_ON_FAILURE", "on")]);
        let (sender, receiver) = connect(a.on(0), b.on(0)).unwrap();
        // SAFETY: it is empty.
        let request = unsafe { receiver.receive(&[Buffer::EMPTY]) }.unwrap().unwrap();
        drop(sender);
        let _ = finish(&*receiver, request);
    });
}

#[test]
fn abandoned_buffers_are_never_touched_and_other_connections_go_on() {
    isolated(|| {
        const EACH: usize = 4 << 20;
        let [a, b] = Node::pair(1, WORKERS);
        let mut bystander = a.traffic_to(&b, &[8, 100_000]);
        for deregisters in [true, false] {
            a.host.shape("rail0", CRAWL);
            let (sender, receiver) = connect(a.on(0), b.on(0)).unwrap();
            let (source, rooms) = (Pages::guarded(EACH), Pages::guarded(8 * EACH));
            source.bytes().fill(1);
            // SAFETY: the pages are never unmapped, and the region is not used after its end.
            let sends = unsafe {
                let region = receiver.register(Memory::host(rooms.address, rooms.len)).unwrap();
                for room in rooms.bytes().chunks_mut(EACH) {
                    receiver
                        .receive(&[Buffer { region: Some(region), ..lend(room) }])
                        .unwrap()
                        .unwrap();
                }
                let sends = [0; 8].map(|_| until(|| sender.send(&lend(source.bytes()))).unwrap());
                until(|| Ok((rooms.address.read_volatile() == 1).then_some(()))).unwrap();
                if deregisters {
                    receiver.deregister(region).unwrap();
                }
                sends
            };
            let _still_open = deregisters.then_some(receiver);
            rooms.bytes().fill(2);
            a.host.shape("rail0", "1gbit");
            bystander.deliver(50).unwrap();
            assert_eq!(finish(&*sender, sends[7]).unwrap_err().kind(), ErrorKind::Remote);
            assert!(!rooms.bytes().contains(&1));
        }
        a.traffic_to(&b, MIXED).deliver(8).unwrap();
    });
}
