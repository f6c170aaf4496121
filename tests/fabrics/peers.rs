//! Peers that die or stop, in processes of their own and through the shipped file; and dead rails.

use crate::stream::{End, Stream, connect, deliver};
use crate::{Settings, alone, configure, for_each, open, succeed};
use std::io::{Read, Write};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{io, thread};
use weft_core::transport::{Handle, Transport};
use weft_core::{ErrorKind, Qos};
use weft_foreign::Foreign;
use weft_testing::hosts::{Host, isolated_with, rerun, role};
use weft_testing::in_guest;
use weft_testing::traffic::{PATIENCE, until};

/// Four of these are more than the sockets hold, so that a stopped peer leaves a transfer half done.
const LARGE: &[usize] = &[8 << 20];
const MIXED: &[usize] = &[8, 1 << 20, 0, 5000, 300_007];
const MARK: &[u8] = b"handle:";

fn shipped() -> Foreign {
    // SAFETY: it is our own plugin.
    unsafe { Foreign::load(weft_testing::library(), None) }.unwrap()
}

fn sending(plugin: &Foreign, mut handle: Handle) -> Stream {
    let sender = until(|| plugin.connect(0, &mut handle, Qos::default())).unwrap();
    Stream::new(End::Sender(sender), LARGE)
}

fn receiving(plugin: &Foreign, mut to_sender: impl Write) -> Stream {
    let (mut listener, handle) = plugin.listen(0).unwrap();
    to_sender.write_all(&[MARK, &handle].concat()).and_then(|()| to_sender.flush()).unwrap();
    Stream::new(End::Receiver(until(|| listener.accept()).unwrap()), LARGE)
}

fn read_handle(mut from_receiver: impl Read) -> Handle {
    let (mut seen, mut handle) = (Vec::new(), [0; _]);
    while !seen.ends_with(MARK) {
        from_receiver.read_exact(std::slice::from_mut(seen.push_mut(0))).unwrap();
    }
    from_receiver.read_exact(&mut handle).map(|()| handle).unwrap()
}

/// The other end of a stream, which goes on until it fails. Dropping it kills it.
struct Peer(Child);

impl Peer {
    /// Plays the peer's part, if this process is one.
    fn play() {
        let mut stream = match role().as_deref() {
            Some("sender") => sending(&shipped(), read_handle(io::stdin())),
            Some("receiver") => receiving(&shipped(), io::stdout()),
            _ => return,
        };
        let start = Instant::now();
        while start.elapsed() < PATIENCE && stream.step(usize::MAX).is_ok() {
            thread::sleep(Duration::from_micros(50));
        }
        std::process::exit(0);
    }

    /// Starts one in the role `part`, and returns our end once messages flow.
    fn start(plugin: &Foreign, part: &str) -> (Self, Stream) {
        // A stopped peer that outlived a crashed test would hold its output open for ever.
        let mut command = rerun(&["setpriv", "--pdeathsig", "KILL"], part);
        let mut peer = Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        let mut stream = match part {
            "sender" => receiving(plugin, peer.0.stdin.as_mut().unwrap()),
            _ => sending(plugin, read_handle(peer.0.stdout.as_mut().unwrap())),
        };
        until(|| stream.step(usize::MAX).map(|()| (stream.done > 0).then_some(()))).unwrap();
        (peer, stream)
    }

    fn signal(&self, signal: libc::c_int) {
        // SAFETY: it takes no pointer, and the process is our child.
        assert_eq!(unsafe { libc::kill(self.0.id() as _, signal) }, 0);
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn keep_going(stream: &mut Stream, time: Duration) {
    let start = Instant::now();
    until(|| stream.step(usize::MAX).map(|()| (start.elapsed() > time).then_some(()))).unwrap();
}

/// No deadline is to come to the rescue.
const NO_TIMEOUT: Settings = &[("WEFT_TIMEOUT", "1h")];

fn kill_each_end_in_turn() {
    let plugin = shipped();
    for part in ["sender", "receiver"] {
        let (peer, mut stream) = Peer::start(&plugin, part);
        drop(peer);
        let error = until(|| stream.step(usize::MAX).map(|()| None::<()>)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Remote, "{error}");
    }
}

fn a_killed_peer_is_an_error(settings: Settings) {
    Peer::play();
    alone(&[settings, NO_TIMEOUT].concat(), kill_each_end_in_turn);
}
for_each!(a_killed_peer_is_an_error:
    rxm = crate::RXM,
    net = crate::NET,
    net_rma = crate::NET_RMA,
    ucx = crate::UCX
);

fn a_killed_peer_is_an_error_on_soft_roce(settings: Settings) {
    Peer::play();
    if role().is_some() {
        return kill_each_end_in_turn();
    }
    let (test, mut guest) = (rerun(&[], "alone"), in_guest(1, "env"));
    guest.arg("TEST_ROLE=alone").args(test.get_args());
    let output = succeed(configure(&mut guest, &[settings, NO_TIMEOUT].concat()));
    assert!(output.contains("1 passed"), "{output}");
}
for_each!(a_killed_peer_is_an_error_on_soft_roce:
    #[ignore = "slow under emulation; `make test-soft-roce` runs it"]
    rxm = crate::VERBS_RXM,
    #[ignore = "slow under emulation; `make test-soft-roce` runs it"]
    ucx = crate::UCX_RC
);

fn a_stopped_peer_is_waited_for_and_can_be_abandoned(settings: Settings) {
    Peer::play();
    let hasty = [("WEFT_LIBFABRIC_PATIENCE", "1s"), ("WEFT_UCX_PATIENCE", "1s")];
    alone(&[settings, &hasty].concat(), || {
        let plugin = shipped();
        let mut bystanders = connect(&plugin, &plugin, 0).map(|end| Stream::new(end, MIXED));
        for part in ["sender", "receiver"] {
            let (peer, mut stream) = Peer::start(&plugin, part);
            peer.signal(libc::SIGSTOP);
            keep_going(&mut stream, Duration::from_millis(1500));
            peer.signal(libc::SIGCONT);
            let goal = stream.done + 2;
            until(|| stream.step(usize::MAX).map(|()| (stream.done > goal).then_some(()))).unwrap();

            peer.signal(libc::SIGSTOP);
            keep_going(&mut stream, Duration::from_millis(200));
            bystanders.iter_mut().for_each(|stream| stream.step(usize::MAX).unwrap());
            // SAFETY: the region is this connection's, and is not used again.
            unsafe { stream.end.connection().deregister(stream.region) }.unwrap();
            let pages = stream.memory().as_mut_ptr_range();
            let (start, end) =
                (pages.start.addr().next_multiple_of(4096), pages.end.addr() & !4095);
            let protect = |access| {
                let first = pages.start.with_addr(start).cast();
                // SAFETY: the pages are leaked memory, which only the library could still use.
                assert_eq!(unsafe { libc::mprotect(first, end - start, access) }, 0);
            };
            stream.memory().fill(0);
            // A read now faults, or brings the peer zeros that fail its check.
            protect(if part == "sender" {
                libc::PROT_READ | libc::PROT_WRITE
            } else {
                libc::PROT_NONE
            });
            peer.signal(libc::SIGCONT);
            let mut peer = peer;
            let ended = until(|| deliver(&mut bystanders, 5).map(|()| peer.0.try_wait().unwrap()));
            assert!(ended.unwrap().success(), "the peer did not end with an error of Weft's");
            protect(libc::PROT_READ);
            assert!(stream.memory().chunks(4096).all(|page| *page == [0; 4096][..page.len()]));
        }
    });
}
for_each!(a_stopped_peer_is_waited_for_and_can_be_abandoned:
    rxm = crate::RXM,
    net = crate::NET,
    net_rma = crate::NET_RMA,
    ucx = crate::UCX
);

/// Pieces at every offset, receives that wait in vain, and a path that falls silent.
fn traffic_is_striped_and_outlives_a_rail(settings: Settings) {
    let rails = [("NCCL_SOCKET_IFNAME", "rail"), ("WEFT_LIBFABRIC_PATIENCE", "1s")];
    isolated_with(
        |command| _ = configure(command, &[settings, &rails].concat()),
        || {
            let hosts = Host::pair(2);
            let [from, to] = hosts.each_ref().map(|host| {
                host.enter();
                let transport = open(&[]).0.unwrap();
                // Its endpoints open in the namespace of the first thread to listen.
                let listener = transport.listen(0).unwrap().0;
                (transport, listener)
            });
            let (mut listener, mut handle) = to.0.listen(0).unwrap();
            hosts[0].enter();
            let sender = until(|| from.0.connect(0, &mut handle, Qos::default())).unwrap();
            let ends = [End::Sender(sender), End::Receiver(until(|| listener.accept()).unwrap())];
            let mut streams = ends.map(|end| Stream::new(end, MIXED));
            let mut run = |done: &dyn Fn(usize) -> bool| {
                until(|| {
                    for (host, stream) in hosts.iter().zip(&mut streams) {
                        host.enter();
                        stream.step(usize::MAX)?;
                    }
                    Ok(done(streams[1].done).then_some(streams[1].done))
                })
                .unwrap()
            };
            let before =
                run(&|_| ["rail0", "rail1"].iter().all(|it| hosts[0].sent_bytes(it) > 8 << 20));
            hosts.iter().for_each(|host| host.set_deaf("rail0", true));
            run(&|done| done > before + 50);
        },
    );
}
for_each!(traffic_is_striped_and_outlives_a_rail: net = crate::NET, net_rma = crate::NET_RMA);
