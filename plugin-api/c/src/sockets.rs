//! Sockets that a forked child does not keep. Their comments are written for a reader of C.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Mutex;
use weft_core::{CloseOnFork, PerProcess, lock};

const FLAGS: c_int = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;

static SOCKETS: PerProcess<Mutex<BTreeMap<c_int, CloseOnFork<OwnedFd>>>> =
    PerProcess::new(Mutex::default);

/// Keeps the new descriptor that `open` returns, and gives its number or a negative errno.
fn keep(open: impl FnOnce() -> c_int) -> c_int {
    let opened = CloseOnFork::open(|| match open() {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: it is new, so nothing else owns it.
        number => Ok(unsafe { OwnedFd::from_raw_fd(number) }),
    });
    match opened {
        Ok(socket) => {
            let number = socket.as_raw_fd();
            // An earlier one of this number was ended with a plain `close`, and must not be again.
            std::mem::forget(lock(SOCKETS.get()).insert(number, socket));
            number
        }
        Err(cause) => -cause.raw_os_error().unwrap_or(libc::EIO),
    }
}

/// Like `socket`, but the result never blocks, and is closed in a forked child, which would
/// otherwise hide this process's death from its peers. Returns it, or a negative errno.
#[unsafe(no_mangle)]
pub extern "C" fn weft_kit_socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    // SAFETY: it takes no pointer.
    keep(|| unsafe { libc::socket(domain, kind | FLAGS, protocol) })
}

/// The same for `accept`, on a listener that does not block.
#[unsafe(no_mangle)]
pub extern "C" fn weft_kit_accept(listener: c_int) -> c_int {
    // SAFETY: null asks for no address.
    keep(|| unsafe { libc::accept4(listener, null_mut(), null_mut(), FLAGS) })
}

/// Closes a socket from `weft_kit_socket` or `weft_kit_accept`. Never use `close` on one.
#[unsafe(no_mangle)]
pub extern "C" fn weft_kit_close(socket: c_int) {
    let _closed_after_unlocking = lock(SOCKETS.get()).remove(&socket);
}
