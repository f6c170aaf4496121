//! Closes the sockets that a socket provider forgets.
//!
//! It accepts a connection before it reads the caller's request. If the endpoint closes in
//! between, as it does when that flow has been dropped, nothing refers to the socket any more.

use socket2::{Protocol, SockAddr, SockRef};
use std::os::fd::{BorrowedFd, RawFd};
use std::path::PathBuf;
use std::{fs, slice};

/// Some of this process's sockets, each with what identifies it beyond its number.
#[derive(Default)]
pub struct Sockets(Vec<(RawFd, PathBuf)>);

fn identity(descriptor: RawFd) -> Option<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{descriptor}")).ok()
}

fn is_tcp_at(descriptor: RawFd, address: &[u8]) -> bool {
    // SAFETY: it is only asked about. If another thread has closed it, the questions fail or are
    // answered for another file, and `close_remaining` checks its identity.
    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
    let socket = SockRef::from(&descriptor);
    let is_here = |local: SockAddr| {
        // SAFETY: the kernel has written that many bytes.
        address == unsafe { slice::from_raw_parts(local.as_ptr().cast(), local.len() as usize) }
    };
    socket.local_addr().is_ok_and(is_here)
        && socket.protocol().is_ok_and(|protocol| protocol == Some(Protocol::TCP))
}

impl Sockets {
    /// Those that a listener at `address`, a `sockaddr`, has accepted, and the listener itself.
    pub fn at(address: &[u8]) -> Self {
        let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let identify = |descriptor| Some((descriptor, identity(descriptor)?));
        Self(descriptors.filter(|&it| is_tcp_at(it, address)).filter_map(identify).collect())
    }

    /// Closes those that are still open.
    ///
    /// # Safety
    /// They must all have been a provider's, which has since been closed.
    pub unsafe fn close_remaining(self) {
        for (descriptor, then) in self.0 {
            if identity(descriptor) == Some(then) {
                // SAFETY: it is still the same socket, and its owner is gone.
                unsafe { libc::close(descriptor) };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};

    #[test]
    fn a_forgotten_socket_is_closed_and_a_reused_number_is_not() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let place = listener.local_addr().unwrap();
        let mut caller = TcpStream::connect(place).unwrap();
        std::mem::forget(listener.accept().unwrap());
        let family = (libc::AF_INET as u16).to_ne_bytes();
        let sockets = Sockets::at(
            &[&family[..], &place.port().to_be_bytes(), &[127, 0, 0, 1], &[0; 8]].concat(),
        );
        assert_eq!(sockets.0.len(), 2);
        drop(listener);
        let successor = TcpListener::bind("127.0.0.1:0").unwrap();
        // SAFETY: the listener is closed, and the other is forgotten.
        unsafe { sockets.close_remaining() };
        assert_eq!(caller.read(&mut [0]).unwrap(), 0);
        successor.local_addr().unwrap();
    }
}
