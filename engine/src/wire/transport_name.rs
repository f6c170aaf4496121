//! How an end says which transport an address is of.

use std::fmt;

/// The start of a fabric's name, padded with zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TransportName(pub [u8; Self::LEN]);

impl TransportName {
    pub const LEN: usize = 12;

    pub fn new(name: impl AsRef<[u8]>) -> Self {
        Self(std::array::from_fn(|index| name.as_ref().get(index).copied().unwrap_or(0)))
    }

    /// Without the padding.
    pub fn bytes(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

impl fmt::Display for TransportName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().escape_ascii().fmt(f)
    }
}
