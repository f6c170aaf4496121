//! Entry points for `fuzz/`. Each panics if a parser misbehaves.

use crate::address::Offer;
use crate::frames::{END_OF_STREAM, HEADER, PutHeader, bare_frame};
use crate::inbox::{Destination, Inbox, Recipient};
use crate::preamble::{MAX_STREAMS, Preamble};
use crate::streams::StreamShared;
use socket2::{Domain, Socket, Type};
use weft_core::Result;
use weft_core::fabric::Address;

const ROOM: usize = 300;
const MARGIN: usize = 64;

/// Reads `bytes` as an address and as a preamble.
pub fn handshake(bytes: &[u8]) {
    if let Ok(encoded) = Address::new(bytes)
        && let Ok(decoded) = Offer::decode(&encoded)
    {
        // Another order of the runs can make it too long to encode.
        assert!(
            decoded.encode().ok().is_none_or(|again| Offer::decode(&again).unwrap() == decoded)
        );
    }
    let Some(preamble) = bytes.first_chunk().and_then(Preamble::decode) else { return };
    assert!((0..=Preamble::LEN).all(|len| Preamble::may_begin_with(&bytes[..len])));
    if let Preamble::Stream { streams, .. } = preamble {
        assert!((1..=MAX_STREAMS).contains(&streams.into()));
    }
}

struct Recorder<'a> {
    shared: &'a StreamShared,
    heard: Vec<Vec<u8>>,
}

// SAFETY: `receive` keeps what it exposes for longer than the inbox.
unsafe impl Recipient for Recorder<'_> {
    fn note(&mut self, note: &[u8]) -> Result<()> {
        self.heard.push(note.into());
        Ok(())
    }

    fn claim(&mut self, put: PutHeader) -> Result<Destination> {
        self.shared.claim(put)
    }

    fn landed(&mut self, put: PutHeader) -> Result<()> {
        self.shared.release(put, false);
        self.note(&put.encode())
    }

    fn end_of_stream(&mut self) -> Result<()> {
        self.note(&bare_frame(END_OF_STREAM))
    }
}

/// What an inbox makes of `bytes`, read `step` at a time: its frames, its memory, and success.
fn receive(bytes: &[u8], step: usize, capacity: usize) -> (Vec<Vec<u8>>, Vec<u8>, bool) {
    let (near, far) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
    let (mut memory, shared) = (vec![0; MARGIN + ROOM + MARGIN], StreamShared::new(true));
    shared.expose(0, memory.as_mut_ptr().expose_provenance() + MARGIN, ROOM as u32, step % 2 == 1);
    let (mut recorder, mut inbox) =
        (Recorder { shared: &shared, heard: vec![] }, Inbox::new(capacity));
    let sound = bytes.chunks(step).all(|chunk| {
        assert_eq!(far.send(chunk).unwrap(), chunk.len());
        inbox.read(&near, &mut recorder).map(|open| assert!(open)).is_ok()
    });
    assert!(memory[..MARGIN] == [0; MARGIN] && memory[MARGIN + ROOM..] == [0; MARGIN]);
    (recorder.heard, memory, sound)
}

/// Reads `bytes` as frames, both at once and in pieces, on a control socket or a data stream.
pub fn frames(choice: u8, bytes: &[u8]) {
    let capacity = if choice.is_multiple_of(2) { HEADER + 100 } else { HEADER };
    let step = 1 + usize::from(choice / 2);
    assert_eq!(receive(bytes, step, capacity), receive(bytes, usize::MAX, capacity));
}
