//! How the engine's ids are encoded.

use crate::ids::{
    EndpointsId, Epoch, FlowId, Generation, MAX_RAILS, PeerId, PerRail, RailId, RailSet, SlotId,
    Token,
};
use weft_core::wire::{Field, Reader, Writer};
use weft_core::{Result, error};

macro_rules! wrapped_integers {
    ($($name:ident($integer:ty)),*) => {$(
        impl Field for $name {
            const SIZE: usize = <$integer>::SIZE;

            #[inline]
            fn store(self, bytes: &mut [u8]) {
                self.0.store(bytes);
            }

            #[inline]
            fn load(bytes: &[u8]) -> Self {
                Self(Field::load(bytes))
            }
        }
    )*};
}

wrapped_integers!(
    EndpointsId(u64),
    Epoch(u64),
    FlowId(u16),
    Generation(u32),
    PeerId(u128),
    RailSet(u8),
    SlotId(u8)
);

impl Field for Token {
    const SIZE: usize = 16;

    fn store(self, bytes: &mut [u8]) {
        Writer::new(bytes).put(self.endpoints).put(self.secret);
    }

    fn load(bytes: &[u8]) -> Self {
        let (endpoints, secret) = bytes.split_at(EndpointsId::SIZE);
        Self { endpoints: Field::load(endpoints), secret: Field::load(secret) }
    }
}

impl<T: Field> Field for PerRail<T> {
    const SIZE: usize = MAX_RAILS * T::SIZE;

    fn store(self, bytes: &mut [u8]) {
        for (value, bytes) in self.0.into_iter().zip(bytes.chunks_mut(T::SIZE)) {
            value.store(bytes);
        }
    }

    fn load(bytes: &[u8]) -> Self {
        Self(std::array::from_fn(|rail| T::load(&bytes[rail * T::SIZE..][..T::SIZE])))
    }
}

pub fn read_rail(reader: &mut Reader<'_>) -> Result<RailId> {
    let index = reader.get::<u8>()?;
    RailId::new(index.into()).ok_or_else(|| error!(Remote, "the peer named rail {index}"))
}
