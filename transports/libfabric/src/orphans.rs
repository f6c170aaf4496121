//! Closes the sockets that a socket provider forgets.
//!
//! It accepts a connection before it reads the caller's request. If the endpoint closes in
//! between, as it does when that flow has been dropped, nothing refers to the socket any more.

use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::path::PathBuf;

/// Some of this process's sockets, each with what identifies it beyond its number.
#[derive(Default)]
pub struct Sockets(Vec<(RawFd, PathBuf)>);

fn identity(descriptor: RawFd) -> Option<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{descriptor}")).ok()
}

fn is_tcp_at(descriptor: RawFd, address: &[u8]) -> bool {
    let (mut local, mut protocol) =
        ([0u8; size_of::<libc::sockaddr_storage>()], MaybeUninit::new(0));
    let mut lens = [size_of_val(&local), size_of_val(&protocol)].map(|len| len as libc::socklen_t);
    // SAFETY: the lengths keep both calls within their buffers, and they only read the descriptor.
    unsafe {
        libc::getsockname(descriptor, local.as_mut_ptr().cast(), &mut lens[0]) == 0
            && local.get(..lens[0] as usize) == Some(address)
            && libc::getsockopt(
                descriptor,
                libc::SOL_SOCKET,
                libc::SO_PROTOCOL,
                protocol.as_mut_ptr().cast(),
                &mut lens[1],
            ) == 0
            && protocol.assume_init() == libc::IPPROTO_TCP
    }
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
