use crate::provider::{Buffer, Region};

/// GPU memory that the NIC may have written: one buffer of each region.
///
/// [`flush_device`](weft_core::fabric::Fabric::flush_device) would need no such list, but it comes
/// too early. The engine calls it once, while a lost link may still be draining the peer's puts.
/// One that landed after that read would never be flushed, and could reach the GPU on top of the
/// buffer's next message. `flush_closed_links` comes only after the links have closed, and is given
/// no buffer to read.
#[derive(Default)]
pub struct UnflushedRegions(Vec<Buffer>);

impl UnflushedRegions {
    pub fn into_buffers(self) -> Vec<Buffer> {
        self.0
    }

    #[inline]
    pub fn add(&mut self, buffer: Buffer) {
        if self.0.iter().rev().all(|known| known.region != buffer.region) {
            self.0.push(buffer);
        }
    }

    pub fn absorb(&mut self, other: Self) {
        other.0.into_iter().for_each(|buffer| self.add(buffer));
    }

    pub fn forget(&mut self, region: Region) {
        self.0.retain(|buffer| buffer.region != region);
    }
}
