//! The control channel's socket, in the clear or encrypted.

use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::io::{self, BufReader, Read, Write};
use weft_encryption::{HANDSHAKE_BYTES, Refusal, Session};

/// Keeps a handshake that was made for another of Weft's listeners from serving here.
pub const PROLOGUE: &[u8] = b"weft tools";

/// The only lines that an end with a key sends in the clear.
#[derive(Serialize, Deserialize)]
pub enum Opening {
    /// A handshake message: the caller's, and then the listener's.
    Noise(Vec<u8>),
    Refused(u8),
}

impl Opening {
    pub fn parse(line: &[u8]) -> Option<Self> {
        serde_json::from_slice(line).ok()
    }

    pub fn into_noise(self) -> Option<[u8; HANDSHAKE_BYTES]> {
        let Self::Noise(message) = self else { return None };
        message.try_into().ok()
    }

    pub fn into_refusal(self) -> Option<Refusal> {
        let Self::Refused(byte) = self else { return None };
        Refusal::from_byte(byte)
    }
}

/// A record that is not authentic reads as an error of kind `InvalidData`.
pub struct Wire {
    socket: Socket,
    session: Option<Session>,
}

impl Wire {
    pub fn new(socket: Socket) -> Self {
        Self { socket, session: None }
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub fn is_encrypted(&self) -> bool {
        self.session.is_some()
    }

    /// Encrypts all that follows. An honest peer waits its turn here, and anything that `reader`
    /// already holds would pass for authentic.
    pub fn encrypt(reader: &mut BufReader<Self>, session: Session) -> io::Result<()> {
        if !reader.buffer().is_empty() {
            return Err(io::Error::other("unencrypted bytes follow the handshake"));
        }
        reader.get_mut().session = Some(session);
        Ok(())
    }

    pub fn write_line(&mut self, value: &impl Serialize) -> io::Result<()> {
        let line = serde_json::to_string(value)? + "\n";
        let Some(session) = &mut self.session else {
            return self.socket.write_all(line.as_bytes());
        };
        session.seal(line.as_bytes()).map_err(io::Error::other)?;
        let written = self.socket.write_all(session.unsent());
        session.handle_sent(session.unsent().len());
        written
    }
}

impl Read for Wire {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Some(session) = &mut self.session else { return self.socket.read(into) };
        loop {
            let damaged = |cause| io::Error::new(io::ErrorKind::InvalidData, cause);
            let mut plain = session.plaintext().map_err(damaged)?;
            if !plain.is_empty() {
                let len = plain.read(into)?;
                session.consume(len);
                return Ok(len);
            }
            match self.socket.read(session.receive_room())? {
                0 => return Ok(0),
                len => session.handle_received(len),
            }
        }
    }
}
