//! From an outbox to an inbox, in every encoding, over a local socket that the test can damage.

use crate::encoder::{Encoder, Encoding};
use crate::frames::{HEADER, Header, Kind, MAX_ASIDE};
use crate::inbox::{Inbox, Recipient};
use crate::outbox::Outbox;
use crate::put::{Destination, Outgoing, PutHeader};
use crate::wire::Wire;
use socket2::{Domain, Socket, Type};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use weft_core::Result;
use weft_encryption::{Initiator, Key, respond};
use weft_testing::assert_says;

#[derive(Default)]
struct Recorder {
    notes: Vec<Vec<u8>>,
    memory: Vec<u8>,
    landed: Vec<u32>,
    is_worker: bool,
}

fn is_polled(stamp: u32) -> bool {
    stamp.is_multiple_of(2)
}

// SAFETY: `claim` checks that the put fits `memory`, which is never resized.
unsafe impl Recipient for Recorder {
    fn note(&mut self, note: &[u8]) -> Result<()> {
        self.notes.push(note.to_vec());
        Ok(())
    }

    fn claim(&mut self, put: PutHeader) -> Result<Destination> {
        assert!(put.offset as usize + put.len as usize <= self.memory.len());
        let address = self.memory.as_mut_ptr().expose_provenance() + put.offset as usize;
        Ok(Destination { address, is_polled: is_polled(put.stamp) })
    }

    fn landed(&mut self, put: PutHeader) -> Result<()> {
        self.landed.push(put.stamp);
        Ok(())
    }

    fn is_worker(&self) -> bool {
        self.is_worker
    }
}

fn pair() -> (Socket, Socket) {
    Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap()
}

fn wires(is_encrypted: bool) -> [Wire; 2] {
    if !is_encrypted {
        return [Wire::Clear, Wire::Clear];
    }
    let key = Key::from_secret(&[b'k'; 32]).unwrap();
    let (initiator, first) = Initiator::start(&key, b"").unwrap();
    let (listener, answer) = respond(&key, b"", &first).unwrap();
    [initiator.finish(&answer).unwrap(), listener].map(Wire::encrypted)
}

/// Stretches that shrink and stretches that do not, with no zero byte.
fn tensor(len: usize) -> Vec<u8> {
    let mut state = 1u32;
    let byte = |at: usize| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        if at % 2 == 1 && at % 600_000 < 300_000 { 0x3f } else { (state >> 24).max(1) as u8 }
    };
    (0..len).map(byte).collect()
}

/// Puts of `lens` from one source, with a note after each.
struct Sender {
    source: Vec<u8>,
    lens: Vec<u32>,
    notes: Vec<Vec<u8>>,
    encoding: Arc<Encoding>,
    outbox: Outbox,
    queued: usize,
    sent: Vec<u32>,
}

impl Sender {
    fn new(lens: &[u32], is_summed: bool, compresses: bool) -> Self {
        let encoding = Arc::new(Encoding::new(is_summed, compresses));
        Self {
            source: tensor(lens.iter().sum::<u32>() as usize),
            lens: lens.into(),
            notes: (0..lens.len()).map(|index| vec![index as u8; index * 5]).collect(),
            outbox: Outbox::new(4096, 16, Encoder::new(Arc::clone(&encoding))),
            encoding,
            queued: 0,
            sent: Vec::new(),
        }
    }

    /// Returns whether there is more to write.
    fn write(&mut self, socket: &Socket, wire: &mut Wire) -> bool {
        while let Some(&len) = self.lens.get(self.queued) {
            let (op, offset) = (self.queued as u32, self.lens[..self.queued].iter().sum());
            let header = PutHeader { len, offset, stamp: op, ..PutHeader::default() };
            let source = self.source[offset as usize..].as_ptr().expose_provenance();
            let put = Outgoing {
                header,
                source,
                op,
                may_lend: true,
                is_polled: is_polled(op),
                checksum: None,
            };
            // SAFETY: `source` never changes, and the outbox is not used after it is dropped.
            if !unsafe { self.outbox.add_put(put) } {
                break;
            }
            assert!(self.outbox.add_note(&self.notes[self.queued]));
            self.queued += 1;
        }
        self.outbox.write(socket.as_raw_fd(), wire, |op| self.sent.push(op)).unwrap();
        self.queued < self.lens.len() || !self.outbox.is_empty()
    }

    fn recorder(&self) -> Recorder {
        Recorder { memory: vec![0; self.source.len()], ..Recorder::default() }
    }
}

/// Has a new inbox read `bytes`.
fn receive(bytes: &[u8], wire: &mut Wire, recorder: &mut Recorder) -> (Inbox, Result<bool>) {
    let ((left, right), mut inbox) = (pair(), Inbox::new(HEADER + 99));
    assert_eq!(left.send(bytes).unwrap(), bytes.len());
    let read = inbox.read(right.as_raw_fd(), wire, recorder);
    (inbox, read)
}

#[test]
fn a_read_ends_with_a_long_note_but_takes_all_short_ones() {
    let notes_read = |len: usize| {
        let ((left, right), mut inbox) = (pair(), Inbox::new(HEADER + len));
        let mut outbox = Outbox::new(3 * (HEADER + len), 0, Encoder::new(Arc::default()));
        assert!((0..3).all(|_| outbox.add_note(&vec![7; len])));
        outbox.write(left.as_raw_fd(), &mut Wire::Clear, drop).unwrap();
        let mut recorder = Recorder::default();
        [(); 3].map(|()| {
            assert!(inbox.read(right.as_raw_fd(), &mut Wire::Clear, &mut recorder).unwrap());
            recorder.notes.len()
        })
    };
    assert_eq!([notes_read(100), notes_read(10_000)], [[3, 3, 3], [1, 2, 3]]);
}

#[test]
fn notes_and_puts_survive_any_cutting_by_the_socket() {
    let lens = [1, 31, 32, 33, 170_001, 900_000, 4000, 129, 9000, 2, 300_000, 2];
    for choice in 0..32 {
        let [is_summed, compresses, is_encrypted, is_narrow, is_worker] =
            [1, 2, 4, 8, 16].map(|bit| choice & bit > 0);
        let (mut sender, (left, right)) = (Sender::new(&lens, is_summed, compresses), pair());
        left.set_send_buffer_size(if is_narrow { 4096 } else { 4 << 20 }).unwrap();
        let ([mut near, mut far], mut recorder) = (wires(is_encrypted), sender.recorder());
        recorder.is_worker = is_worker;
        let mut inbox = Inbox::new(HEADER + 55);
        for _ in 0..2000 {
            sender.write(&left, &mut near);
            // A worker reads only when the socket says so.
            if rustix::io::ioctl_fionread(&right).unwrap() > 0 {
                assert!(inbox.read(right.as_raw_fd(), &mut far, &mut recorder).unwrap());
            }
            sender.outbox.shrink();
            inbox.shrink();
        }
        let all: Vec<u32> = (0..lens.len() as u32).collect();
        assert_eq!((&sender.sent, &recorder.landed, &recorder.notes), (&all, &all, &sender.notes));
        assert!(recorder.memory == sender.source && sender.outbox.is_empty());
        let (before, after) = sender.encoding.compressed_bytes();
        assert_eq!(before > 400_000 && after < before * 3 / 4, compresses);
    }
}

#[test]
fn a_change_of_any_byte_is_found_before_anyone_can_use_it() {
    const LENS: [u32; 4] = [4096, 4096, 200, 200];
    for is_encrypted in [false, true] {
        // Every byte of the headers and the short frames, and some of the long bodies.
        for position in (0..).map(|step| if step < 800 { step } else { 800 + (step - 800) * 23 }) {
            let (mut sender, (left, right)) = (Sender::new(&LENS, !is_encrypted, true), pair());
            let ([mut near, mut far], mut bytes) = (wires(is_encrypted), Vec::new());
            while sender.write(&left, &mut near) {}
            drop(left);
            (&right).read_to_end(&mut bytes).unwrap();
            let Some(at) = bytes.len().checked_sub(1 + position) else { break };
            bytes[at] ^= 1 << (position % 8);

            let mut recorder = sender.recorder();
            let (inbox, read) = receive(&bytes, &mut far, &mut recorder);
            assert_says(&read.unwrap_err().to_string(), &["bytes changed on the way"]);
            assert!(inbox.is_corrupt() && sender.notes.starts_with(&recorder.notes));
            let mut start = 0;
            for (stamp, len) in (0..).zip(LENS) {
                let part = start..start + len as usize;
                start = part.end;
                let mut pairs = recorder.memory[part.clone()].iter().zip(&sender.source[part]);
                if recorder.landed.contains(&stamp) {
                    assert!(pairs.all(|(got, sent)| got == sent));
                } else if is_polled(stamp) || is_encrypted {
                    assert!(pairs.all(|(&got, &sent)| got == 0 || got == sent));
                }
            }
        }
    }
}

#[test]
fn a_frame_cannot_reach_past_its_put() {
    let mut block = vec![0; MAX_ASIDE];
    let len = weft_codec::compress(&[7; 8192], &mut block).unwrap();
    let (block, long) = (&block[..len], MAX_ASIDE as u32 + 1);
    for stamp in [0, 1] {
        let frame = |kind, len, part_len, body: &[u8]| {
            let put = PutHeader { len, stamp, ..PutHeader::default() };
            let header = Header { put, part_len, ..Header::bare(kind) };
            [&header.with_body(body, true).encode(), body].concat()
        };
        let half = frame(Kind::Put, 4096, 2048, &[7; 2048]);
        for bytes in [
            frame(Kind::CompressedPut, 4096, 8192, block),
            frame(Kind::CompressedPut, long, long, block),
            frame(Kind::CompressedPut, 4096, 4096, &[0xff; 100]),
            frame(Kind::Put, 4096, 4096, &[7; 4097]),
            frame(Kind::Put, 4096, 4097, &[7; 4097]),
            [&half[..], &frame(Kind::Put, 4096, 2049, &[7; 2049])].concat(),
            [&half[..], &frame(Kind::Put, 8192, 4096, &[7; 4096])].concat(),
        ] {
            let mut recorder = Recorder { memory: vec![0; long as usize], ..Recorder::default() };
            let (inbox, read) = receive(&bytes, &mut Wire::Clear, &mut recorder);
            assert!(read.is_err() && !inbox.is_corrupt() && recorder.landed.is_empty());
            assert!(recorder.memory[4096..].iter().all(|&byte| byte == 0));
        }
    }
}

#[test]
fn a_note_that_can_never_fit_is_an_error() {
    let bytes = [&Header::bare(Kind::Note).with_body(&[0; 100], true).encode()[..], &[0; 100]];
    assert!(receive(&bytes.concat(), &mut Wire::Clear, &mut Recorder::default()).1.is_err());
}
