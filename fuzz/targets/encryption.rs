//! Key files, the handshake, and records that a path cuts up and changes.
#![no_main]

use arbitrary::Arbitrary;
use std::io::Read;
use weft_encryption::{HANDSHAKE_BYTES, Initiator, Key, Session, respond};

#[derive(Arbitrary, Debug)]
enum Input<'a> {
    KeyFile(&'a [u8]),
    /// What a stranger sends in place of either message.
    Handshake([u8; HANDSHAKE_BYTES], &'a [u8]),
    Records(Vec<Step<'a>>),
}

#[derive(Arbitrary, Debug)]
enum Step<'a> {
    /// Up to two records' worth.
    Seal(u16, bool),
    /// Moves up to this much from the sender to the path.
    Send(u16),
    Flip(u16, u8),
    Cut(u16, u16),
    Insert(u16, &'a [u8]),
    /// Reads up to this much from the path, and consumes plaintext in pieces of the other length.
    Receive(u16, u16),
    Shrink,
}

fn key() -> Key {
    Key::from_bytes([7; 32])
}

/// The receiver must give only a prefix of what was sealed, and all of it if the path is honest.
fn play(steps: &[Step<'_>]) {
    let (initiator, first) = Initiator::start(&key(), b"").unwrap();
    let (mut receiver, answer) = respond(&key(), b"", &first).unwrap();
    let mut sender = initiator.finish(&answer).unwrap();
    let (mut sealed, mut path, mut opened) = (Vec::new(), Vec::<u8>::new(), Vec::new());
    let (mut is_honest, mut has_failed) = (true, false);
    for step in steps.iter().take(64) {
        let within = |place: u16| usize::from(place) % (path.len() + 1);
        is_honest &= !matches!(step, Step::Flip(..) | Step::Cut(..) | Step::Insert(..));
        match *step {
            Step::Seal(len, twice) => {
                let start = sealed.len();
                let end = start + (usize::from(len) << u8::from(twice));
                sealed.extend((start..end).map(|index| (index % 251) as u8));
                sender.seal(&sealed[start..]).unwrap();
            }
            Step::Send(len) => {
                let len = sender.unsent().len().min(len.into());
                path.extend(&sender.unsent()[..len]);
                sender.handle_sent(len);
            }
            Step::Flip(place, bits) => {
                let place = within(place);
                path.get_mut(place).into_iter().for_each(|byte| *byte ^= bits);
            }
            Step::Cut(from, to) => {
                let (from, to) = (within(from), within(to));
                path.drain(from.min(to)..to);
            }
            Step::Insert(place, bytes) => {
                let place = within(place);
                path.splice(place..place, bytes.iter().copied());
            }
            Step::Receive(len, piece) => {
                let bytes: Vec<_> = path.drain(..path.len().min(len.into())).collect();
                let received = receive(&mut receiver, &bytes, usize::from(piece) + 1, &mut opened);
                assert!(received.is_none() || !has_failed, "an error is final");
                has_failed = received.is_none();
            }
            Step::Shrink => {
                sender.shrink();
                receiver.shrink();
            }
        }
    }
    path.extend(sender.unsent());
    let received = receive(&mut receiver, &path, usize::MAX, &mut opened);
    assert!(sealed.starts_with(&opened));
    assert!(!is_honest || (received.is_some() && opened.len() == sealed.len()));
}

fn receive(to: &mut Session, mut bytes: &[u8], piece: usize, opened: &mut Vec<u8>) -> Option<()> {
    loop {
        let plain = to.plaintext().ok()?;
        if let len @ 1.. = plain.len().min(piece) {
            opened.extend(&plain[..len]);
            to.consume(len);
        } else if bytes.is_empty() {
            return Some(());
        } else {
            let len = bytes.read(to.receive_room()).unwrap();
            assert_ne!(len, 0, "there is room once the plaintext is gone");
            to.handle_received(len);
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: Input<'_>| match input {
    Input::KeyFile(contents) => drop(Key::from_secret(contents)),
    Input::Handshake(message, prologue) => {
        assert!(respond(&key(), prologue, &message).is_err());
        assert!(Initiator::start(&key(), prologue).unwrap().0.finish(&message).is_err());
    }
    Input::Records(steps) => play(&steps),
});
