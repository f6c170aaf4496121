//! A connection that holds all that one can of what its peer shares, and never gives it back.

use super::World;
use weft_core::fabric::Fabric;
use weft_core::transport::{Buffer, MAX_GROUP, MAX_RECEIVES, Receiver, Sender};
use weft_core::{Memory, Result};

/// No fabric sends this much eagerly.
const LARGE: usize = 65 << 10;
/// The tags of the buffers, of the small messages and of the large one, so that nothing matches.
const TAGS: [i32; 3] = [0, 1, 2];

/// Its receiver has posted every buffer that it can and been asked to credit them, and its sender
/// has filled its window with messages that nobody reads. Dropping it aborts it.
pub struct Stuck {
    _ends: (Box<dyn Sender>, Box<dyn Receiver>),
    _memory: Vec<u8>,
}

impl Stuck {
    /// This many take all the slots that a peer gives to buffers with no message waiting.
    pub const ENOUGH_TO_STARVE: usize = 6;

    /// Brings a new connection into that state.
    pub fn new<F: Fabric>(
        world: &World<F>,
        (sender, receiver): (Box<dyn Sender>, Box<dyn Receiver>),
    ) -> Result<Self> {
        let mut memory = vec![0; LARGE];
        let address = memory.as_mut_ptr();
        // SAFETY: the memory is dropped after both ends, and no message ever moves through it.
        unsafe {
            let region = Some(receiver.register(Memory::host(address, LARGE))?);
            for _ in 0..MAX_RECEIVES {
                receiver.receive(&[Buffer { address, len: 1, tag: TAGS[0], region }; MAX_GROUP])?;
            }
            let region = Some(sender.register(Memory::host(address, LARGE))?);
            while sender.send(&Buffer { tag: TAGS[1], ..Buffer::EMPTY })?.is_some() {}
            for _ in 0..10 {
                sender.send(&Buffer { address, len: LARGE, tag: TAGS[2], region })?;
                world.idle();
            }
        }
        Ok(Self { _ends: (sender, receiver), _memory: memory })
    }
}
