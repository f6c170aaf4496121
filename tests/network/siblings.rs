//! A connection that fails at its receiver costs the others of its peer no message.

use crate::sharing::{LARGE, memory};
use crate::{NO_WORKERS, Node, lend_pages};
use std::thread;
use std::time::{Duration, Instant};
use weft_conformance::Pages;
use weft_core::transport::{Buffer, Receiver, Request, Sender};
use weft_testing::hosts::{Host, isolated};
use weft_testing::traffic::{connect, finish, until};

/// For an unwritable buffer. Only the kernel's copy gives an error, where the decoder's would fault.
const KERNEL_COPIES: &[(&str, &str)] =
    &[NO_WORKERS[0], ("WEFT_TIMEOUT", "3"), ("WEFT_COMPRESSION", "off")];

/// A connection whose receives are exposed as they are posted, since it has had one long message.
/// Its peer has then had time to settle.
fn connect_exposing(from: &Node, to: &Node) -> (Box<dyn Sender>, Box<dyn Receiver>) {
    let (sender, receiver) = connect(from.on(0), to.on(0)).unwrap();
    // SAFETY: they came from `memory`.
    unsafe {
        let (receive, message) = (receiver.receive(&[memory(LARGE)]).unwrap(), memory(LARGE));
        finish(&*sender, until(|| sender.send(&message)).unwrap()).unwrap();
        finish(&*receiver, receive.unwrap()).unwrap();
    }
    thread::sleep(Duration::from_millis(1500));
    (sender, receiver)
}

/// While a caller polls, the service thread looks only once in a tick. So what is sent right after
/// this stays unread.
fn keep_polling(receiver: &dyn Receiver, pending: Request) {
    for _ in 0..230 {
        assert!(receiver.test(pending, &mut [0; _]).unwrap().is_none());
        thread::sleep(Duration::from_millis(1));
    }
}

/// Waits until no socket of `host` holds bytes that it has yet to send.
fn await_all_sent(host: &Host) {
    until(|| Ok((!host.sh("ss -ti").contains("notsent")).then_some(()))).unwrap();
}

/// Receives the message with tag 1 into a buffer that is too short for it.
fn fail_with_a_short_buffer(receiver: Box<dyn Receiver>) {
    // SAFETY: it came from `memory`.
    let receive = unsafe { receiver.receive(&[Buffer { tag: 1, ..memory(4) }]) };
    receive.and_then(|request| finish(&*receiver, request.unwrap())).unwrap_err();
}

/// A sender leaves right after its last message, and then `abort` ends a sibling at the receiver.
/// That sibling has a buffer exposed, and holds a message of 8 bytes with tag 1.
fn abort_a_sibling_after_the_sender_has_left(abort: fn(Box<dyn Receiver>)) {
    // The receiver's next tick would read the message, so each try leaves at another time.
    let leave_after = |millis: u64| {
        let [a, b] = Node::pair(1, &[("WEFT_TCP_WORKERS", "0"), ("WEFT_TIMEOUT", "10")]);
        // The end of the link would wake the receiver's service thread, which would read it.
        b.host.filter_input("ends", "tcp flags & (fin | rst) != 0 drop");
        let (sender, receiver) = connect(a.on(0), b.on(0)).unwrap();
        let (other_sender, other_receiver) = connect_exposing(&a, &b);
        let mut sizes = [0; _];
        // SAFETY: they came from `memory`.
        unsafe {
            let held = Buffer { tag: 1, ..memory(8) };
            finish(&*other_sender, until(|| other_sender.send(&held)).unwrap()).unwrap();
            // While a caller polls, the service thread looks only once in a tick.
            let pending = other_receiver.receive(&[memory(LARGE)]).unwrap().unwrap();
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(millis) {
                assert!(other_receiver.test(pending, &mut sizes).unwrap().is_none());
                let message = memory(8);
                finish(&*sender, until(|| sender.send(&message)).unwrap()).unwrap();
                finish(&*receiver, receiver.receive(&[memory(8)]).unwrap().unwrap()).unwrap();
                thread::sleep(Duration::from_millis(1));
            }
            a.host.enter();
            let message = memory(8);
            finish(&*sender, until(|| sender.send(&message)).unwrap()).unwrap();
            drop((sender, other_sender));
            drop(a.engine);

            b.host.enter();
            abort(other_receiver);
            let receive = receiver.receive(&[memory(8)]).unwrap().unwrap();
            assert_eq!(finish(&*receiver, receive).unwrap(), 8);
        }
    };
    isolated(|| (200..300).step_by(20).for_each(leave_after));
}

#[test]
fn a_siblings_abort_loses_no_message_of_a_sender_that_has_left() {
    abort_a_sibling_after_the_sender_has_left(drop);
}

#[test]
fn a_siblings_oversize_message_loses_none_of_a_sender_that_has_left() {
    abort_a_sibling_after_the_sender_has_left(fail_with_a_short_buffer);
}

/// Long eager messages wait in the socket while `abort` ends a sibling, which has a buffer exposed.
/// They must be read before the link is dropped, since a sender that is killed cannot repeat them.
/// Ahead of them comes a message with tag 1 for the sibling, which has read it if `is_held`.
fn abort_a_sibling_ahead_of_unread_messages(abort: fn(Box<dyn Receiver>), is_held: bool) {
    const LEN: usize = 12 << 10;
    isolated(|| {
        let [a, b] = Node::pair(1, NO_WORKERS);
        let (sender, receiver) = connect(a.on(0), b.on(0)).unwrap();
        let (other_sender, other_receiver) = connect_exposing(&a, &b);
        // SAFETY: they came from `memory`.
        unsafe {
            let send = |sender: &dyn Sender, tag| {
                let message = Buffer { tag, ..memory(LEN) };
                finish(sender, until(|| sender.send(&message)).unwrap()).unwrap();
            };
            if is_held {
                send(&*other_sender, 1);
            }
            let pending = other_receiver.receive(&[memory(LARGE)]).unwrap().unwrap();
            keep_polling(&*other_receiver, pending);
            if !is_held {
                send(&*other_sender, 1);
            }
            (0..4).for_each(|_| send(&*sender, 0));
            await_all_sent(&a.host);
            abort(other_receiver);
            for _ in 0..4 {
                let receive = receiver.receive(&[memory(LEN)]).unwrap().unwrap();
                assert_eq!(receiver.test(receive, &mut [0; _]).unwrap(), Some(1));
            }
        }
    });
}

#[test]
fn a_siblings_abort_first_reads_every_message_that_has_arrived() {
    abort_a_sibling_ahead_of_unread_messages(drop, true);
}

#[test]
fn a_siblings_short_buffer_for_a_held_message_first_reads_every_other() {
    abort_a_sibling_ahead_of_unread_messages(fail_with_a_short_buffer, true);
}

#[test]
fn a_siblings_oversize_message_first_reads_every_message_behind_it() {
    abort_a_sibling_ahead_of_unread_messages(fail_with_a_short_buffer, false);
}

#[test]
fn a_buffer_that_cannot_be_written_fails_only_its_own_connection() {
    isolated(|| {
        let [a, b] = Node::pair(1, KERNEL_COPIES);
        let (sender, receiver) = connect(a.on(0), b.on(0)).unwrap();
        let (bad_sender, bad_receiver) = connect(a.on(0), b.on(0)).unwrap();
        let pages = Pages::new(64 * LARGE).unwrap();
        let (room, message) = (lend_pages(&pages, 64 * LARGE), memory(64 * LARGE));
        // SAFETY: all outlive the connections. Weft may itself copy the first bytes of a frame, so
        // the protected pages lie in the middle of one of these 512 KiB frames, where the kernel writes.
        unsafe {
            let middle = room.address.add(33 * LARGE + (256 << 10)).cast();
            assert_eq!(libc::mprotect(middle, 64 << 10, libc::PROT_READ), 0);
            let receive = receiver.receive(&[memory(8)]).unwrap().unwrap();
            let bad_receive = bad_receiver.receive(&[room]).unwrap().unwrap();
            until(|| bad_sender.send(&message)).unwrap();
            finish(&*bad_receiver, bad_receive).unwrap_err();
            let message = memory(8);
            until(|| sender.send(&message)).unwrap();
            assert_eq!(finish(&*receiver, receive).unwrap(), 8);
        }
    });
}

/// One poll reads only half of a piece from the control socket, and so reports nothing.
#[test]
fn a_siblings_abort_first_reads_the_messages_behind_a_long_put() {
    isolated(|| {
        let hosts = Host::pair(1);
        for host in &hosts {
            host.sh("cd /proc/sys/net/ipv4; echo 4096 16000000 16000000 | tee tcp_rmem >tcp_wmem");
        }
        let settings =
            [("WEFT_TCP_STREAMS", "0"), ("WEFT_COMPRESSION", "off"), ("WEFT_TIMEOUT", "3")];
        let [a, b] = hosts.map(|host| Node::open(&host, &settings));
        let (sender, receiver) = connect(a.on(0), b.on(0)).unwrap();
        let (other_sender, other_receiver) = connect_exposing(&a, &b);
        let (long, short) = (memory(4 * LARGE), memory(8));
        // SAFETY: they came from `memory`.
        unsafe {
            let pending = other_receiver.receive(&[memory(4 * LARGE)]).unwrap().unwrap();
            keep_polling(&*other_receiver, pending);
            let put = until(|| other_sender.send(&long)).unwrap();
            for _ in 0..100 {
                assert!(other_sender.test(put, &mut [0; _]).unwrap().is_none());
            }
            finish(&*sender, until(|| sender.send(&short)).unwrap()).unwrap();
            await_all_sent(&a.host);
            // The sender can repeat nothing, as if it had been killed.
            b.host.filter_input("silence", "meta l4proto tcp drop");
            drop(other_receiver);
            let receive = receiver.receive(&[memory(8)]).unwrap().unwrap();
            assert_eq!(receiver.test(receive, &mut [0; _]).unwrap(), Some(1));
        }
    });
}

/// The second link meets the buffer only after the first has aborted its flow.
#[test]
fn a_buffer_that_two_rails_cannot_write_fails_only_its_own_connection() {
    isolated(|| {
        let [a, b] = Node::pair(2, KERNEL_COPIES);
        let (sender, receiver) = connect(a.on(0), b.on(0)).unwrap();
        let (bad_sender, bad_receiver) = connect_exposing(&a, &b);
        let pages = Pages::new(64 * LARGE).unwrap();
        let (room, message) = (lend_pages(&pages, 64 * LARGE), memory(64 * LARGE));
        // SAFETY: all outlive the connections. The protected pages lie in the middle of each
        // 512 KiB frame, where only the kernel writes.
        unsafe {
            for frame in 0..128 {
                let middle = room.address.add(frame * (512 << 10) + (256 << 10)).cast();
                assert_eq!(libc::mprotect(middle, 64 << 10, libc::PROT_READ), 0);
            }
            let receive = receiver.receive(&[memory(8)]).unwrap().unwrap();
            let bad_receive = bad_receiver.receive(&[room]).unwrap().unwrap();
            keep_polling(&*bad_receiver, bad_receive);
            let bad_send = until(|| bad_sender.send(&message)).unwrap();
            // Both links should hold a frame before the receiver reads either.
            (0..20).for_each(|_| _ = bad_sender.test(bad_send, &mut [0; _]));
            let poll = || {
                _ = bad_sender.test(bad_send, &mut [0; _]);
                bad_receiver.test(bad_receive, &mut [0; _])
            };
            until(poll).unwrap_err();
            assert_eq!(receiver.test(receive, &mut [0; _]).unwrap(), None);
            let message = memory(8);
            until(|| sender.send(&message)).unwrap();
            assert_eq!(finish(&*receiver, receive).unwrap(), 8);
        }
    });
}
