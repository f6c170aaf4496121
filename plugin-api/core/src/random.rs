use crate::{Context, Result};
use std::io;

/// Bytes from the kernel's random source, for tokens that a stranger must not guess.
pub fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    const { assert!(N <= 256, "the kernel may cut a longer request short") };
    let mut bytes = [0; N];
    loop {
        // SAFETY: the pointer and the length describe `bytes`.
        if unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), N, 0) } >= 0 {
            return Ok(bytes);
        }
        let cause = io::Error::last_os_error();
        if cause.kind() != io::ErrorKind::Interrupted {
            return Err(cause).context(|| "cannot read random bytes");
        }
    }
}
