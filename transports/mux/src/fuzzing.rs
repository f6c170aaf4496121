//! An entry point for `fuzz/`. It panics if a parser misbehaves.

use crate::frame::{Frame, Header};
use crate::handshake::{ConnectMessage, ListenerAddress};
use crate::reorder::Sequencer;
use weft_core::fabric::Address;
use weft_core::wire::{Reader, Writer};

/// Reads each of `messages` as an address, as a connect message and as the next message of one
/// link.
pub fn messages(messages: &[&[u8]]) {
    let (mut sequencer, mut arrived, mut delivered) = (Sequencer::starting_at(0), Vec::new(), 0);
    for &message in messages {
        let _ = Address::new(message).and_then(|address| ListenerAddress::decode(&address));
        let _ = ConnectMessage::read(message);
        let mut reader = Reader::new(message);
        let Ok(Header { sequence, .. }) = Header::read(&mut reader) else { continue };
        arrived.push((sequence, reader.rest()));
        let outcome = sequencer.arrive(sequence, reader.rest(), |bytes| {
            assert!(arrived.contains(&(delivered, bytes)), "a frame is out of order");
            delivered += 1;
            let mut again = vec![0; bytes.len()];
            let mut writer = Writer::new(&mut again);
            Frame::read(bytes)?.write(&mut writer);
            assert!(bytes.starts_with(writer.written()));
            Ok(())
        });
        if outcome.is_err() {
            return;
        }
    }
}
