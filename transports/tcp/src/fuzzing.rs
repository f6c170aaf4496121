//! Entry points for `fuzz/`. Each panics if a parser misbehaves.

use crate::address::Offer;
use crate::frames::{HEADER, Header, Kind};
use crate::inbox::{Inbox, Recipient};
use crate::preamble::{Greeting, LinkId, MAX_STREAMS, Preamble, Verdict};
use crate::put::{Destination, PutHeader};
use crate::streams::StreamShared;
use crate::wire::{Wire, iovec_into};
use socket2::{Domain, Socket, Type};
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use weft_core::Result;
use weft_core::fabric::Address;
use weft_encryption::Key;

const ROOM: usize = 300;
const MARGIN: usize = 64;

static KEY: LazyLock<Key> = LazyLock::new(|| Key::from_secret(&[b'k'; 32]).unwrap());

fn pair() -> (Socket, Socket) {
    Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap()
}

/// Reads `bytes` as an address, as a greeting, and as the answer to one.
pub fn handshake(bytes: &[u8]) {
    if let Ok(encoded) = Address::new(bytes)
        && let Ok(decoded) = Offer::decode(&encoded)
    {
        // Another order of the runs can make it too long to encode.
        assert!(
            decoded.encode().ok().is_none_or(|again| Offer::decode(&again).unwrap() == decoded)
        );
    }
    let (near, far) = pair();
    let mut greeting = Greeting::new(Preamble::Control { link: LinkId(0) }, Some(&KEY)).unwrap();
    let mut wire = greeting.send(&near).unwrap().unwrap();
    far.send(bytes).unwrap();
    // SAFETY: the vector is a live array.
    let _ = unsafe { wire.receive(near.as_raw_fd(), &[iovec_into(&mut [0; 8])]) };
    assert!(matches!(wire, Wire::Opening(_)));

    let Some(greeting) = bytes.first_chunk() else { return };
    assert!(!matches!(Greeting::answer(greeting, Some(&KEY), &far), Verdict::Admitted(..)));
    let Verdict::Admitted(preamble, _) = Greeting::answer(greeting, None, &far) else { return };
    assert!((0..=Greeting::LEN).all(|len| Greeting::may_begin_with(&bytes[..len])));
    if let Preamble::Stream { streams, .. } = preamble {
        assert!((1..=MAX_STREAMS).contains(&streams.into()));
    }
}

#[derive(Debug, PartialEq)]
enum Heard {
    Note(Vec<u8>),
    Landed(PutHeader),
    End,
}

struct Recorder<'a> {
    shared: &'a StreamShared,
    heard: Vec<Heard>,
}

// SAFETY: `receive` keeps what it exposes for longer than the inbox, and reads it only afterwards.
unsafe impl Recipient for Recorder<'_> {
    fn note(&mut self, note: &[u8]) -> Result<()> {
        self.heard.push(Heard::Note(note.into()));
        Ok(())
    }

    fn claim(&mut self, put: PutHeader) -> Result<Destination> {
        self.shared.claim(put)
    }

    fn landed(&mut self, put: PutHeader) -> Result<()> {
        self.shared.release(put, false);
        self.heard.push(Heard::Landed(put));
        Ok(())
    }

    fn end_of_stream(&mut self) -> Result<()> {
        self.heard.push(Heard::End);
        Ok(())
    }
}

/// What an inbox makes of `bytes`, read `step` at a time: its frames, its memory, and success.
fn receive(bytes: &[u8], step: usize, choice: u8) -> (Vec<Heard>, Vec<u8>, bool) {
    let (near, far) = pair();
    let (mut memory, shared) = (vec![0; MARGIN + ROOM + MARGIN], StreamShared::new(true));
    shared.expose(0, memory.as_mut_ptr().expose_provenance() + MARGIN, ROOM as u32, choice & 2 > 0);
    let mut inbox = Inbox::new(if choice & 1 > 0 { HEADER } else { HEADER + 100 });
    let mut recorder = Recorder { shared: &shared, heard: vec![] };
    let sound = bytes.chunks(step).all(|chunk| {
        assert_eq!(far.send(chunk).unwrap(), chunk.len());
        let read = inbox.read(near.as_raw_fd(), &mut Wire::Clear, &mut recorder);
        read.map(|open| assert!(open)).is_ok()
    });
    assert!(memory[..MARGIN] == [0; MARGIN] && memory[MARGIN + ROOM..] == [0; MARGIN]);
    (recorder.heard, memory, sound)
}

/// A fuzzer would never find a header's checksum. So each eight bytes of `script` spell out a header
/// with small numbers, and its body follows them.
fn spell_frames(mut script: &[u8]) -> Vec<u8> {
    let mut frames = Vec::new();
    while let Some((fields, rest)) = script.split_first_chunk::<8>() {
        let [kind, slot, len, offset, stamp, body_len, part_len, manner] = *fields;
        use Kind::*;
        let kinds = [Note, Put, Ping, EndOfStream, CompressedPut, Refusal];
        let (len, part_len) = (2 * u32::from(len), 2 * u32::from(part_len));
        let put = PutHeader {
            slot,
            len,
            offset: offset.into(),
            stamp: stamp.into(),
            ..PutHeader::default()
        };
        let header =
            Header { put, part_len, ..Header::bare(kinds[usize::from(kind) % kinds.len()]) };
        let body;
        (body, script) = rest.split_at(rest.len().min(body_len.into()));
        let start = frames.len();
        frames.extend(header.with_body(body, manner & 1 > 0).encode().iter().chain(body));
        if manner >= 128 {
            let at = start + usize::from(manner - 128) % (frames.len() - start);
            frames[at] ^= 1;
        }
    }
    frames
}

/// Reads `script` as frames, both at once and in pieces, on a control socket or a data stream.
pub fn frames(choice: u8, script: &[u8]) {
    let (bytes, step) = (spell_frames(script), 1 + usize::from(choice / 4));
    assert_eq!(receive(&bytes, step, choice), receive(&bytes, usize::MAX, choice));
}
