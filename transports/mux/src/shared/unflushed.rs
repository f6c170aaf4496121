use crate::provider::{Buffer, Region};

/// GPU memory that the NIC may have written: one buffer of each region, sorted by region.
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
        if let Err(position) = self.search(buffer.region) {
            self.0.insert(position, buffer);
        }
    }

    pub fn absorb(&mut self, other: Self) {
        other.0.into_iter().for_each(|buffer| self.add(buffer));
    }

    pub fn forget(&mut self, region: Region) {
        if let Ok(position) = self.search(region) {
            self.0.remove(position);
        }
    }

    #[inline]
    fn search(&self, region: Region) -> Result<usize, usize> {
        self.0.binary_search_by_key(&region.0, |buffer| buffer.region.0)
    }
}
