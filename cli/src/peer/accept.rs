//! Picks the other end out of whoever calls the port of `--listen`.

use super::wire::{Opening, PROLOGUE, Wire};
use super::{Channel, Handshake, broken};
use crate::exit::Result;
use crate::output::note;
use std::io::{self, BufRead, BufReader, Read};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};
use weft_core::AcceptQueue;
use weft_encryption::{Key, Refusal, respond};

const MAX_CALLERS: usize = 64;
const MAX_HANDSHAKE: u64 = 4 << 10;

/// An accepted connection whose handshake has not all arrived.
struct Caller {
    /// It does not block.
    reader: BufReader<Wire>,
    line: Vec<u8>,
}

impl Caller {
    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { reader: BufReader::new(Wire::new(stream.into())), line: Vec::new() })
    }

    /// Reads what has arrived. `WouldBlock` means that more may follow.
    fn read_handshake(&mut self, key: Option<&Key>) -> io::Result<Result<Handshake, Refusal>> {
        loop {
            let room = MAX_HANDSHAKE - self.line.len() as u64;
            self.reader.by_ref().take(room).read_until(b'\n', &mut self.line)?;
            let line = std::mem::take(&mut self.line);
            let needed_key = key.filter(|_| !self.reader.get_ref().is_encrypted());
            let Some(first) = Opening::parse(&line).and_then(Opening::into_noise) else {
                let theirs = serde_json::from_slice::<Result<_, String>>(&line)?;
                let theirs = theirs.map_err(io::Error::other)?;
                return Ok(if needed_key.is_some() { Err(Refusal::KeyNeeded) } else { Ok(theirs) });
            };
            let Some(key) = needed_key else { return Ok(Err(Refusal::NoKey)) };
            let Ok((session, answer)) = respond(key, PROLOGUE, &first) else {
                return Ok(Err(Refusal::OtherKey));
            };
            self.reader.get_mut().write_line(&Opening::Noise(answer.into()))?;
            Wire::encrypt(&mut self.reader, session)?;
        }
    }

    /// Tells the caller, and the user too unless this reason is among those `noted`.
    fn refuse(mut self, refusal: Refusal, noted: &mut Vec<Refusal>) {
        let wire = self.reader.get_mut();
        if !noted.contains(&refusal) {
            noted.push(refusal);
            let peer = wire.socket().peer_addr().ok().and_then(|peer| peer.as_socket());
            let from = peer.map(|peer| format!(" from {}", peer.ip().to_canonical()));
            let (from, why) = (from.unwrap_or_default(), refusal.for_listener());
            note(&format!("refused a call{from}, and still listening: {why}"));
        }
        // The caller may have gone.
        let _ = wire.write_line(&Opening::Refused(refusal.to_byte()));
    }

    fn into_channel(self, timeout: Duration) -> Result<Channel> {
        self.reader.get_ref().socket().set_nonblocking(false).map_err(broken)?;
        Channel::buffered(self.reader, false, timeout)
    }
}

/// Waits for the first caller that sends a handshake, under `key` if there is one. A silent or
/// refused caller delays nobody.
pub(super) fn accept(
    listener: TcpListener,
    key: Option<Key>,
    timeout: Duration,
) -> Result<(Channel, Handshake)> {
    listener.set_nonblocking(true).map_err(broken)?;
    let (mut callers, mut noted) = (AcceptQueue::new(MAX_CALLERS, timeout), Vec::new());
    loop {
        callers.expire(Instant::now());
        // No more than the queue holds, so that each is read before it can be evicted.
        let accepted = listener.incoming().map_while(io::Result::ok).take(MAX_CALLERS);
        for caller in accepted.flat_map(Caller::new) {
            callers.push(caller, Instant::now());
        }
        let mut peer = None;
        callers.advance_each(|mut caller| match caller.read_handshake(key.as_ref()) {
            Ok(Ok(handshake)) => {
                peer.get_or_insert((caller, handshake));
                None
            }
            Ok(Err(refusal)) => {
                caller.refuse(refusal, &mut noted);
                None
            }
            Err(cause) => (cause.kind() == io::ErrorKind::WouldBlock).then_some(caller),
        });
        if let Some((caller, handshake)) = peer {
            return Ok((caller.into_channel(timeout)?, handshake));
        }
        thread::sleep(Duration::from_millis(20));
    }
}
