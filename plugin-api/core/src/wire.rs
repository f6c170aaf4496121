//! Little-endian fields for anything that crosses the network. Reading never panics.

use crate::{Result, error};

/// A value with a fixed little-endian encoding.
pub trait Field: Sized {
    /// The length of the encoding.
    const SIZE: usize;
    /// Encodes into exactly [`SIZE`](Self::SIZE) bytes.
    fn store(self, bytes: &mut [u8]);
    /// Decodes from exactly [`SIZE`](Self::SIZE) bytes.
    fn load(bytes: &[u8]) -> Self;
}

impl<const N: usize> Field for [u8; N] {
    const SIZE: usize = N;

    #[inline]
    fn store(self, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self);
    }

    #[inline]
    fn load(bytes: &[u8]) -> Self {
        std::array::from_fn(|index| bytes[index])
    }
}

macro_rules! integer_fields {
    ($($integer:ty)*) => {$(
        impl Field for $integer {
            const SIZE: usize = size_of::<Self>();

            #[inline]
            fn store(self, bytes: &mut [u8]) {
                self.to_le_bytes().store(bytes);
            }

            #[inline]
            fn load(bytes: &[u8]) -> Self {
                Self::from_le_bytes(Field::load(bytes))
            }
        }
    )*};
}
integer_fields!(u8 u16 u32 i32 u64 u128);

/// Takes fields from the front of bytes that a peer sent.
#[derive(Clone, Copy)]
pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// Starts at the first of `bytes`.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// What has not been read.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    /// The next `len` bytes.
    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or_else(cut_short)
    }

    /// The next field.
    #[inline]
    pub fn get<T: Field>(&mut self) -> Result<T> {
        self.take(T::SIZE).map(T::load)
    }

    /// Bytes written by [`Writer::counted`].
    pub fn counted(&mut self) -> Result<&'a [u8]> {
        let len: u8 = self.get()?;
        self.take(len.into())
    }
}

#[cold]
fn cut_short() -> crate::Error {
    error!(Remote, "the peer sent a message that is cut short")
}

/// Appends fields to a buffer. Writing past its end is a bug, and panics.
pub struct Writer<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

impl<'a> Writer<'a> {
    /// Starts at the front of `buffer`.
    #[inline]
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self { buffer, len: 0 }
    }

    /// The bytes written so far.
    #[inline]
    pub fn written(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    /// How many more bytes fit.
    #[inline]
    pub fn room(&self) -> usize {
        self.buffer.len() - self.len
    }

    /// Appends a field.
    #[inline]
    pub fn put<T: Field>(&mut self, field: T) -> &mut Self {
        field.store(&mut self.buffer[self.len..self.len + T::SIZE]);
        self.len += T::SIZE;
        self
    }

    /// Appends bytes as they are.
    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.buffer[self.len..self.len + bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
        self
    }

    /// Appends at most 255 bytes after their count.
    pub fn counted(&mut self, bytes: &[u8]) -> &mut Self {
        self.put(u8::try_from(bytes.len()).expect("a counted field holds 255 bytes")).bytes(bytes)
    }
}
