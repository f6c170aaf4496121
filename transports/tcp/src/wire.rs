//! Moves a socket's bytes, in the clear or encrypted. Frames do not know which.

use crate::frames::{Kind, QUANTUM};
use std::os::fd::RawFd;
use std::{io, ptr, slice};
use weft_core::{Error, Result, error};
use weft_encryption::{HANDSHAKE_BYTES, Initiator, RECORD_PLAINTEXT, Refusal, Session};

/// Starts a listener's half of the handshake. No frame, and so no refusal, starts with it.
pub const CONSENT: u8 = 0;
/// What is encrypted for one system call. It stays in the core's cache until the kernel has it.
const SEALED_BYTES: usize = 2 * RECORD_PLAINTEXT;

pub fn iovec(address: usize, len: usize) -> libc::iovec {
    libc::iovec { iov_base: ptr::with_exposed_provenance_mut(address), iov_len: len }
}

/// For bytes that are only read through it.
pub fn iovec_of(bytes: &[u8]) -> libc::iovec {
    iovec(bytes.as_ptr().expose_provenance(), bytes.len())
}

pub fn iovec_into(room: &mut [u8]) -> libc::iovec {
    libc::iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() }
}

fn message(vectors: &[libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeroes are an empty message.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (vectors.as_ptr().cast_mut(), vectors.len() as _);
    message
}

/// The bytes that a socket call moved, or `None` if it would have had to wait.
#[inline]
pub fn moved(returned: isize) -> Result<Option<usize>> {
    if returned >= 0 {
        return Ok(Some(returned as usize));
    }
    let cause = io::Error::last_os_error();
    match cause.raw_os_error() {
        Some(libc::EAGAIN | libc::EINTR) => Ok(None),
        Some(libc::EFAULT) => Err(error!(Argument, "a buffer is not in mapped host memory")),
        _ => Err(Error::from(cause)),
    }
}

/// # Safety
/// The vectors must be readable.
#[inline]
unsafe fn send(socket: RawFd, vectors: &[libc::iovec]) -> Result<usize> {
    // SAFETY: the kernel only reads the vectors and what they describe.
    let returned = unsafe {
        match vectors {
            [one] => libc::send(socket, one.iov_base, one.iov_len, libc::MSG_NOSIGNAL),
            _ => libc::sendmsg(socket, &message(vectors), libc::MSG_NOSIGNAL),
        }
    };
    Ok(moved(returned)?.unwrap_or(0))
}

/// What one read has brought.
#[derive(Clone, Copy, Default)]
pub struct Received {
    pub len: usize,
    /// Another read may find more at once.
    pub has_more: bool,
    /// The peer has closed the socket, and all that it sent has been read.
    pub is_closed: bool,
}

/// # Safety
/// The vectors must be writable, and not all empty.
#[inline]
unsafe fn receive(socket: RawFd, vectors: &[libc::iovec]) -> Result<Received> {
    // SAFETY: the kernel writes only what the vectors describe.
    let returned = unsafe {
        match vectors {
            [one] => libc::recv(socket, one.iov_base, one.iov_len, 0),
            _ => libc::recvmsg(socket, &mut message(vectors), 0),
        }
    };
    let Some(len) = moved(returned)? else { return Ok(Received::default()) };
    let room: usize = vectors.iter().map(|vector| vector.iov_len).sum();
    Ok(Received { len, has_more: len == room, is_closed: len == 0 })
}

fn receive_into(socket: RawFd, room: &mut [u8]) -> Result<Received> {
    // SAFETY: the vector is `room`, which no caller leaves empty.
    unsafe { receive(socket, &[iovec_into(room)]) }
}

/// The error of a caller that a listener has turned away for `reason`.
pub fn refused(reason: u8) -> Error {
    match Refusal::from_byte(reason) {
        Some(refusal) => error!(Usage, "{}", refusal.for_caller()),
        None => error!(Remote, "the peer refused the call for the unknown reason {reason}"),
    }
}

/// A caller that has sent its half of the handshake.
pub struct Handshake {
    /// `None` once the answer is whole.
    initiator: Option<Initiator>,
    answer: [u8; 1 + HANDSHAKE_BYTES],
    filled: usize,
}

impl Handshake {
    /// Reads no further than the answer, so that what follows keeps the socket readable.
    fn advance(&mut self, socket: RawFd) -> Result<Option<Session>> {
        if self.filled < self.answer.len() {
            let received = receive_into(socket, &mut self.answer[self.filled..])?;
            if received.is_closed {
                return Err(error!(Remote, "the peer closed the socket in the key handshake"));
            }
            self.filled += received.len;
        }
        let [verdict, message @ ..] = &self.answer;
        if self.filled >= 2 && *verdict == Kind::Refusal as u8 {
            return Err(refused(message[0]));
        }
        if self.filled < self.answer.len() {
            return Ok(None);
        }
        let initiator = self.initiator.take().filter(|_| *verdict == CONSENT);
        let session = initiator.and_then(|initiator| initiator.finish(message).ok());
        session
            .map(Some)
            .ok_or_else(|| error!(Remote, "the peer did not prove that it has the key"))
    }
}

pub struct Cipher {
    session: Session,
    /// The plain bytes that the unsent records stand for.
    sealed: usize,
    is_corrupt: bool,
}

impl Cipher {
    /// Bytes count as taken only when the socket has all their records. So a caller has nothing to
    /// flush, and offers the same bytes again until then.
    ///
    /// # Safety
    /// The vectors must be readable.
    unsafe fn send(&mut self, socket: RawFd, vectors: &[libc::iovec]) -> Result<usize> {
        let mut taken = 0;
        while taken < QUANTUM {
            if self.sealed == 0 {
                // SAFETY: the vectors are this function's own.
                unsafe { self.seal(vectors, taken) }?;
            }
            if self.sealed == 0 {
                break;
            }
            // SAFETY: the vector is the session's buffer.
            let len = unsafe { send(socket, &[iovec_of(self.session.unsent())]) }?;
            self.session.handle_sent(len);
            if !self.session.unsent().is_empty() {
                break;
            }
            taken += std::mem::take(&mut self.sealed);
        }
        Ok(taken)
    }

    /// Encrypts some of what follows the first `skipped` bytes.
    ///
    /// # Safety
    /// The vectors must be readable.
    unsafe fn seal(&mut self, vectors: &[libc::iovec], mut skipped: usize) -> Result<()> {
        for vector in vectors.iter().filter(|vector| vector.iov_len > 0) {
            // SAFETY: it is readable, and not empty, so its address is a real one.
            let bytes = unsafe { slice::from_raw_parts(vector.iov_base.cast(), vector.iov_len) };
            let rest = &bytes[skipped.min(bytes.len())..];
            skipped -= bytes.len() - rest.len();
            // A short remainder is not worth a system call of its own.
            let len = if rest.len() < SEALED_BYTES * 5 / 4 { rest.len() } else { SEALED_BYTES };
            self.session.seal(&rest[..len])?;
            self.sealed += len;
            if self.sealed >= SEALED_BYTES {
                break;
            }
        }
        Ok(())
    }

    fn plaintext(&mut self) -> Result<&[u8]> {
        self.session.plaintext().inspect_err(|_| self.is_corrupt = true)
    }

    /// Only bytes that have been authenticated reach the vectors.
    ///
    /// # Safety
    /// The vectors must be writable.
    unsafe fn receive(&mut self, socket: RawFd, vectors: &[libc::iovec]) -> Result<Received> {
        let mut received = Received { has_more: true, ..Received::default() };
        if self.plaintext()?.is_empty() {
            received = receive_into(socket, self.session.receive_room())?;
            self.session.handle_received(std::mem::take(&mut received.len));
        }
        for vector in vectors {
            let mut filled = 0;
            while filled < vector.iov_len {
                let plain = self.plaintext()?;
                let len = plain.len().min(vector.iov_len - filled);
                if len == 0 {
                    return Ok(Received { len: received.len + filled, ..received });
                }
                // SAFETY: this lies within the vector, which is no part of the session's buffer.
                unsafe { vector.iov_base.cast::<u8>().add(filled).copy_from(plain.as_ptr(), len) };
                self.session.consume(len);
                filled += len;
            }
            received.len += filled;
        }
        Ok(Received { has_more: true, ..received })
    }
}

/// The state of one socket's bytes.
pub enum Wire {
    Clear,
    /// Nothing is sent until the listener has proved that it has the key.
    Opening(Box<Handshake>),
    Encrypted(Box<Cipher>),
}

impl Wire {
    pub fn opening(initiator: Initiator) -> Self {
        Self::Opening(Handshake { initiator: Some(initiator), answer: [0; _], filled: 0 }.into())
    }

    pub fn encrypted(session: Session) -> Self {
        Self::Encrypted(Cipher { session, sealed: 0, is_corrupt: false }.into())
    }

    /// Returns how many bytes the socket has taken. The next call must start with the rest.
    ///
    /// # Safety
    /// The vectors must be readable, and unchanged until they are taken.
    #[inline]
    pub unsafe fn send(&mut self, socket: RawFd, vectors: &[libc::iovec]) -> Result<usize> {
        // SAFETY: both only read the vectors.
        unsafe {
            match self {
                Self::Clear => send(socket, vectors),
                Self::Opening(_) => Ok(0),
                Self::Encrypted(cipher) => cipher.send(socket, vectors),
            }
        }
    }

    /// For a few bytes, on a socket that holds no others.
    pub fn send_whole(&mut self, socket: RawFd, bytes: &[u8]) -> Result<()> {
        // SAFETY: the vector is `bytes`.
        if unsafe { self.send(socket, &[iovec_of(bytes)]) }? < bytes.len() {
            return Err(error!(System, "an empty socket did not take {} bytes", bytes.len()));
        }
        Ok(())
    }

    /// # Safety
    /// The vectors must be writable, and not all empty.
    #[inline]
    pub unsafe fn receive(&mut self, socket: RawFd, vectors: &[libc::iovec]) -> Result<Received> {
        match self {
            // SAFETY: it writes only the vectors.
            Self::Clear => unsafe { receive(socket, vectors) },
            Self::Opening(handshake) => {
                let Some(session) = handshake.advance(socket)? else {
                    return Ok(Received::default());
                };
                *self = Self::encrypted(session);
                Ok(Received { has_more: true, ..Received::default() })
            }
            // SAFETY: it writes only the vectors.
            Self::Encrypted(cipher) => unsafe { cipher.receive(socket, vectors) },
        }
    }

    /// Whether it holds bytes that have left the socket, which will not signal them again.
    #[inline]
    pub fn has_unread(&mut self) -> Result<bool> {
        match self {
            Self::Encrypted(cipher) => Ok(!cipher.plaintext()?.is_empty()),
            _ => Ok(false),
        }
    }

    /// Whether a record has failed its authentication.
    pub fn is_corrupt(&self) -> bool {
        matches!(self, Self::Encrypted(cipher) if cipher.is_corrupt)
    }

    pub fn has_buffers(&self) -> bool {
        matches!(self, Self::Encrypted(cipher) if cipher.session.has_large_buffers())
    }

    /// Gives back the large buffers that are empty.
    pub fn shrink(&mut self) {
        if let Self::Encrypted(cipher) = self {
            cipher.session.shrink();
        }
    }
}
