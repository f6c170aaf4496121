//! The records that follow the handshake.
//!
//! A record is a little-endian `u16` length, its complement, and one Noise message of that length.
//! Only the tag authenticates. The complement makes a damaged length an error at once, where the
//! reader would otherwise wait for bytes that never come.

use crate::buffer::{Buffer, SMALL};
use snow::TransportState;
use weft_core::{Error, Result, error};

const HEADER: usize = 4;
const TAG: usize = 16;

/// What a record adds to its plaintext.
pub const RECORD_OVERHEAD: usize = HEADER + TAG;

/// The plaintext of a full record: the most that Noise allows, in whole lines of NCCL's LL128.
pub const RECORD_PLAINTEXT: usize = (u16::MAX as usize - TAG) / 128 * 128;

const FULL_RECORD: usize = RECORD_PLAINTEXT + RECORD_OVERHEAD;

/// Each direction changes its key after this many records, which hold at most 4 GiB. TLS 1.3
/// allows AES-GCM 90 times as much under one key.
const REKEY_RECORDS: u64 = 1 << 16;

/// One end of an encrypted stream. Its owner moves the bytes to and from the socket.
pub struct Session {
    noise: Box<TransportState>,
    unsent: Buffer,
    /// Records not yet opened, of which the last may be incomplete.
    received: Buffer,
    /// The rest of the last record opened.
    opened: Buffer,
    failure: Option<Error>,
}

impl Session {
    pub(crate) fn new(noise: TransportState) -> Self {
        Self {
            noise: Box::new(noise),
            unsent: Buffer::default(),
            received: Buffer::default(),
            opened: Buffer::default(),
            failure: None,
        }
    }

    /// Appends `plain` to the unsent bytes, in as many records as it needs.
    pub fn seal(&mut self, plain: &[u8]) -> Result<()> {
        let sealed = plain.len() + plain.len().div_ceil(RECORD_PLAINTEXT) * RECORD_OVERHEAD;
        // With room for the backlog twice over, moving it costs a constant for each byte sealed.
        let size = (2 * self.unsent.queued().len() + sealed).next_power_of_two();
        self.unsent.reserve(sealed, size.max(SMALL));
        for piece in plain.chunks(RECORD_PLAINTEXT) {
            let (header, message) = self.unsent.room().split_at_mut(HEADER);
            let written = self.noise.write_message(piece, message);
            let len = written.map_err(|cause| error!(Internal, "cannot encrypt: {cause}"))?;
            header[..2].copy_from_slice(&(len as u16).to_le_bytes());
            header[2..].copy_from_slice(&(!(len as u16)).to_le_bytes());
            self.unsent.commit(HEADER + len);
            if self.noise.sending_nonce().is_multiple_of(REKEY_RECORDS) {
                self.noise.rekey_outgoing();
            }
        }
        Ok(())
    }

    /// The bytes to write to the socket.
    pub fn unsent(&self) -> &[u8] {
        self.unsent.queued()
    }

    /// The socket took the first `len` of the unsent bytes.
    pub fn handle_sent(&mut self, len: usize) {
        self.unsent.consume(len);
    }

    /// Where to read from the socket. It is never empty after [`plaintext`](Self::plaintext) was.
    pub fn receive_room(&mut self) -> &mut [u8] {
        // A damaged header is for `plaintext` to report.
        let record = self.next_record_len().ok().flatten().unwrap_or(HEADER);
        let missing = record.saturating_sub(self.received.queued().len());
        // Bytes move only if their record cannot end where it lies. After one move, a run of full
        // records fills the buffer exactly, and needs no more.
        self.received.reserve(missing, if record <= SMALL { SMALL } else { 2 * FULL_RECORD });
        self.received.room()
    }

    /// The socket filled the first `len` bytes of the room.
    pub fn handle_received(&mut self, len: usize) {
        self.received.commit(len);
    }

    /// Authenticated bytes that are not yet consumed, from one record. Empty if the next record
    /// is incomplete. After an error, every call gives that error.
    pub fn plaintext(&mut self) -> Result<&[u8]> {
        if self.opened.queued().is_empty() {
            if self.failure.is_none() {
                self.failure = self.open_record().err();
            }
            if let Some(failure) = &self.failure {
                return Err(failure.clone());
            }
        }
        Ok(self.opened.queued())
    }

    /// Drops the first `len` bytes of the plaintext.
    pub fn consume(&mut self, len: usize) {
        self.opened.consume(len);
    }

    /// Gives back the large buffers that are empty.
    pub fn shrink(&mut self) {
        self.unsent.shrink();
        self.received.shrink();
        self.opened.shrink();
    }

    /// Whether [`shrink`](Self::shrink) has anything to give back, now or once it is empty.
    pub fn has_large_buffers(&self) -> bool {
        self.unsent.is_large() || self.received.is_large() || self.opened.is_large()
    }

    /// The length of the next record with its header, once the header is here.
    fn next_record_len(&self) -> Result<Option<usize>> {
        let Some(&[a, b, c, d]) = self.received.queued().first_chunk() else { return Ok(None) };
        let (len, complement) = (u16::from_le_bytes([a, b]), u16::from_le_bytes([c, d]));
        let record = HEADER + usize::from(len);
        if len != !complement || record <= RECORD_OVERHEAD || record > FULL_RECORD {
            return Err(damaged("has a damaged length"));
        }
        Ok(Some(record))
    }

    fn open_record(&mut self) -> Result<()> {
        let Some(record) = self.next_record_len()? else { return Ok(()) };
        let Some(message) = self.received.queued().get(HEADER..record) else { return Ok(()) };
        // Without room for the tag as well, snow would allocate.
        self.opened.reserve(message.len(), if record <= SMALL { SMALL } else { FULL_RECORD });
        let read = self.noise.read_message(message, self.opened.room());
        self.opened.commit(read.map_err(|_| damaged("fails authentication"))?);
        self.received.consume(record);
        if self.noise.receiving_nonce().is_multiple_of(REKEY_RECORDS) {
            self.noise.rekey_incoming();
        }
        Ok(())
    }
}

#[cold]
fn damaged(how: &str) -> Error {
    error!(Remote, "an encrypted record {how}: something on the path changed the bytes")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Initiator, Key, respond};

    fn pair() -> (Session, Session) {
        let key = Key::from_secret(&[b'k'; 32]).unwrap();
        let (initiator, first) = Initiator::start(&key, b"").unwrap();
        let (listener, answer) = respond(&key, b"", &first).unwrap();
        (initiator.finish(&answer).unwrap(), listener)
    }

    /// Gives `wire` to `to` in reads of at most `step` bytes, and returns the plaintext.
    fn deliver(mut wire: &[u8], to: &mut Session, step: usize) -> Result<Vec<u8>> {
        let mut plain = Vec::new();
        loop {
            let opened = to.plaintext()?;
            let len = opened.len();
            plain.extend_from_slice(opened);
            to.consume(len);
            if len > 0 {
                continue;
            }
            if wire.is_empty() {
                return Ok(plain);
            }
            let room = to.receive_room();
            let len = room.len().min(wire.len()).min(step);
            assert_ne!(len, 0);
            room[..len].copy_from_slice(wire.split_off(..len).unwrap());
            to.handle_received(len);
        }
    }

    fn seal(from: &mut Session, plain: &[u8]) -> Vec<u8> {
        from.seal(plain).unwrap();
        let wire = from.unsent().to_vec();
        from.handle_sent(wire.len());
        wire
    }

    fn pattern(len: usize) -> Vec<u8> {
        (0..len).map(|index| (index % 251) as u8).collect()
    }

    #[test]
    fn messages_arrive_however_the_stream_is_cut() {
        let (small, full) = (SMALL - RECORD_OVERHEAD, RECORD_PLAINTEXT);
        let plain = [0, 1, small, 7, small + 1, full - 1, full, full + 1, 3 * full].map(pattern);
        for step in [3, 1448, 70_000, usize::MAX] {
            let (mut caller, mut listener) = pair();
            let wire: Vec<_> = plain.iter().flat_map(|it| seal(&mut caller, it)).collect();
            assert!(deliver(&wire, &mut listener, step).unwrap() == plain.concat(), "{step}");
            assert_eq!(deliver(&seal(&mut listener, b"back"), &mut caller, step).unwrap(), b"back");
        }
    }

    #[test]
    fn sealing_behind_a_backlog_keeps_the_order() {
        let (mut caller, mut listener) = pair();
        let (plain, mut wire) = (pattern(200_000), Vec::new());
        for piece in plain.chunks(1500) {
            caller.seal(piece).unwrap();
            wire.extend_from_slice(&caller.unsent()[..1000]);
            caller.handle_sent(1000);
        }
        wire.extend_from_slice(caller.unsent());
        assert!(deliver(&wire, &mut listener, usize::MAX).unwrap() == plain);
    }

    #[test]
    fn any_changed_byte_is_an_error_at_once_and_for_good() {
        for place in 0..RECORD_OVERHEAD + 2 {
            let (mut caller, mut listener) = pair();
            let mut wire = seal(&mut caller, b"hi");
            wire[place] ^= 0x40;
            assert!(deliver(&wire, &mut listener, usize::MAX).is_err(), "{place}");
            assert!(listener.plaintext().is_err(), "{place}");
        }
    }

    #[test]
    fn a_record_cannot_be_repeated_skipped_or_sent_back() {
        let (mut caller, mut listener) = pair();
        let wire = seal(&mut caller, b"one");
        assert!(deliver(&wire, &mut listener, usize::MAX).is_ok());
        assert!(deliver(&wire, &mut listener, usize::MAX).is_err());
        assert!(deliver(&wire, &mut caller, usize::MAX).is_err());

        let (mut caller, mut listener) = pair();
        seal(&mut caller, b"one");
        assert!(deliver(&seal(&mut caller, b"two"), &mut listener, usize::MAX).is_err());
    }

    #[test]
    fn both_ends_change_keys_at_the_same_record() {
        let (mut caller, mut listener) = pair();
        for _ in 0..REKEY_RECORDS {
            caller.seal(b"x").unwrap();
        }
        let wire = seal(&mut caller, b"y");
        // Read by bare Noise under the first key, the last record makes no sense.
        listener.noise.set_receiving_nonce(REKEY_RECORDS);
        let last = &wire[wire.len() - TAG - 1..];
        assert!(listener.noise.read_message(last, &mut [0; TAG + 1]).is_err());
        listener.noise.set_receiving_nonce(0);
        assert_eq!(deliver(&wire, &mut listener, usize::MAX).unwrap().last(), Some(&b'y'));
    }

    #[test]
    fn buffers_grow_for_long_records_and_are_given_back_when_empty() {
        let (mut caller, mut listener) = pair();
        deliver(&seal(&mut caller, &[0; 1000]), &mut listener, usize::MAX).unwrap();
        assert!(!caller.has_large_buffers() && !listener.has_large_buffers());

        let wire = seal(&mut caller, &pattern(30_000));
        deliver(&wire[..20_000], &mut listener, usize::MAX).unwrap();
        listener.shrink();
        assert!(caller.has_large_buffers() && listener.has_large_buffers());
        assert!(deliver(&wire[20_000..], &mut listener, usize::MAX).unwrap() == pattern(30_000));
        caller.shrink();
        listener.shrink();
        assert!(!caller.has_large_buffers() && !listener.has_large_buffers());
    }
}
