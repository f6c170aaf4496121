//! Checked, sequential access to a block's bytes.

use crate::Malformed;

/// An encoding needs more room than it is worth.
#[derive(Debug)]
pub struct TooLong;

pub struct Writer<'a> {
    bytes: &'a mut [u8],
    position: usize,
}

impl<'a> Writer<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub fn position(&self) -> usize {
        self.position
    }

    /// Up to `limit` of the bytes that come next, for a trial that [`Self::reserve`] can then keep.
    pub fn spare(&mut self, limit: usize) -> &mut [u8] {
        let spare = &mut self.bytes[self.position..];
        let len = spare.len().min(limit);
        &mut spare[..len]
    }

    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<&mut [u8], TooLong> {
        let reserved = self.bytes.get_mut(self.position..self.position + len).ok_or(TooLong)?;
        self.position += len;
        Ok(reserved)
    }

    #[inline]
    pub fn put(&mut self, bytes: &[u8]) -> Result<(), TooLong> {
        self.reserve(bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }
}

pub struct Reader<'a> {
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.rest.split_off(..len).ok_or(Malformed)
    }

    pub fn byte(&mut self) -> Result<u8, Malformed> {
        self.rest.split_off_first().copied().ok_or(Malformed)
    }

    /// A 16-bit count.
    pub fn count(&mut self) -> Result<usize, Malformed> {
        Ok(u16::from_le_bytes([self.byte()?, self.byte()?]).into())
    }

    pub fn finish(self) -> Result<(), Malformed> {
        if self.rest.is_empty() { Ok(()) } else { Err(Malformed) }
    }
}
