use crate::{Context, Result};
use std::io;

/// Bytes from the kernel's random source, for tokens that a stranger must not guess.
pub fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(io::Error::from).context(|| "cannot read random bytes")?;
    Ok(bytes)
}
