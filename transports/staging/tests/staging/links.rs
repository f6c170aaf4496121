//! Single links, driven with no engine: a receiver that is late, and a sender that breaks the rules.

use crate::stand_in::*;
use std::time::Duration;
use std::{ptr, thread};
use weft_core::fabric::{Event, Fabric, Link, Posted, Put, Span, Target};
use weft_core::{Memory, MemoryKind, Qos, Report, Result};
use weft_staging::Staged;
use weft_tcp::Tcp;
use weft_testing::assert_says;
use weft_testing::traffic::until;

/// Long enough for a data stream.
const LEN: usize = 40 << 10;

/// A staged link, with two pieces' worth of GPU memory.
struct End {
    link: <Staged<Tcp> as Fabric>::Link,
    key: <Staged<Tcp> as Fabric>::Key,
    memory: *mut u8,
    /// The puts that were sent or have landed.
    puts: usize,
}

impl End {
    /// The sender and the receiver. With no workers, bytes move only when an end is polled.
    fn pair() -> [Self; 2] {
        let fabric = Staged::<Tcp>::open(&on_loopback(0), &mut Report::default()).unwrap();
        let fabric: &Staged<Tcp> = Box::leak(Box::new(fabric));
        let (mut listener, address) = fabric.listen(0).unwrap();
        let mut dial = fabric.dial(0, &address, Qos::default()).unwrap();
        // The listener also takes the link's data streams.
        let (accepted, arrivals) = std::sync::mpsc::channel();
        thread::spawn(move || {
            while let Ok(link) = fabric.poll_accept(&mut listener) {
                link.into_iter().for_each(|link| accepted.send(link).unwrap());
                thread::sleep(Duration::from_millis(1));
            }
        });
        let mut dialled = until(|| fabric.poll_dial(&mut dial)).unwrap();
        assert_eq!(dialled.tell(b"hello").unwrap(), Posted::Yes);
        dialled.push().unwrap();
        [dialled, arrivals.recv().unwrap()].map(|link| {
            let memory = vec![0u8; 2 * LEN].leak().as_mut_ptr();
            let on_gpu = Memory { kind: MemoryKind::Cuda, ..Memory::host(memory, 2 * LEN) };
            // SAFETY: the memory is never freed.
            Self { link, key: unsafe { fabric.register(0, on_gpu) }.unwrap(), memory, puts: 0 }
        })
    }

    fn expose(&mut self) -> Target {
        let buffer =
            Span { address: self.memory, len: 2 * LEN, kind: MemoryKind::Cuda, key: &self.key };
        // SAFETY: the memory is never freed, and the key outlives the link.
        unsafe { self.link.expose(0, buffer) }.unwrap()
    }

    /// Puts a piece full of `byte`, and waits until it is sent.
    fn send(&mut self, target: Target, piece: usize, stamp: u32, byte: u8) {
        let source =
            Span { address: self.memory, len: LEN, kind: MemoryKind::Cuda, key: &self.key };
        // SAFETY: the last put's copy is complete, and the key outlives the link.
        let posted = unsafe {
            self.memory.write_bytes(byte, LEN);
            self.link.put(Put { op: 0, source, target, offset: piece * LEN, stamp })
        };
        assert_eq!(posted.unwrap(), Posted::Yes);
        self.finish(1).unwrap();
    }

    fn finish(&mut self, puts: usize) -> Result<()> {
        until(|| {
            self.link
                .poll(&mut |event| self.puts += usize::from(!matches!(event, Event::Note(_))))?;
            Ok((self.puts >= puts).then(|| self.puts -= puts))
        })
    }

    fn holds(&self, bytes: [u8; 2]) -> bool {
        // SAFETY: the tests look only when no put is on its way.
        let memory = unsafe { &*ptr::slice_from_raw_parts(self.memory, 2 * LEN) };
        memory == bytes.map(|byte| [byte; LEN]).as_flattened()
    }
}

/// On one kernel, TCP acknowledges lent pages that the receiver has yet to read.
#[test]
fn a_block_is_not_used_again_while_the_kernel_refers_to_it() {
    with_gpu(|| {
        let [mut sender, mut receiver] = End::pair();
        // A data stream opens during the first rounds.
        for round in 0..50 {
            let target = receiver.expose();
            sender.send(target, 0, 0, round);
            sender.send(target, 1, 1, !round);
            receiver.finish(2).unwrap();
            assert!(receiver.holds([round, !round]), "round {round}");
            receiver.link.withdraw(0);
            thread::sleep(Duration::from_millis(2));
        }
    });
}

#[test]
fn a_peer_gets_no_more_blocks_than_the_buffer_holds() {
    with_gpu(|| {
        let [mut sender, mut receiver] = End::pair();
        let target = receiver.expose();
        for stamp in 0..2 {
            sender.send(target, 0, stamp, 1);
            receiver.finish(1).unwrap();
        }
        sender.send(target, 0, 2, 9);
        assert_says(&receiver.finish(1).unwrap_err().to_string(), &["twice"]);
        assert!(receiver.holds([1, 0]));
    });
}

#[test]
fn a_withdrawn_buffer_is_not_written_by_a_copy_that_was_waiting() {
    with_gpu(|| {
        let [mut sender, mut receiver] = End::pair();
        let target = receiver.expose();
        sender.send(target, 0, 0, 1);
        sender.send(target, 1, 1, 2);
        HOLDS_COPIES.set(true);
        until(|| receiver.link.poll(&mut |_| {}).map(|()| (HELD.get() == 1).then_some(())))
            .unwrap();
        let release = thread::spawn(|| {
            thread::sleep(Duration::from_millis(200));
            HOLDS_COPIES.set(false);
        });
        receiver.link.withdraw(0);
        // SAFETY: the buffer is withdrawn, so nothing else writes it.
        unsafe { receiver.memory.write_bytes(0, 2 * LEN) };
        release.join().unwrap();
        thread::sleep(Duration::from_millis(100));
        assert!(receiver.holds([0, 0]));
        assert_says(&receiver.finish(1).unwrap_err().to_string(), &["finished buffer"]);
    });
}
