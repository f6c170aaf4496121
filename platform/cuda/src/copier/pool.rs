//! The host memory of copies. It is mapped here and pinned by the copier's thread, so that taking
//! some never waits for the driver.

use memmap2::{Advice, MmapOptions, MmapRaw};
use std::ops::Range;
use std::sync::Mutex;
use weft_core::{Context, Result, lock};

/// What blocks share. At 100 Gbit/s it holds 2 ms of data.
const BLOCK_BYTES: usize = 28 << 20;
/// Follows that, and is the thread's own.
pub const THREAD_BYTES: usize = 4 << 20;
const GRANULE: usize = 4096;

/// The free parts of a range: in order, not empty, and not touching.
struct FreeList(Vec<Range<usize>>);

impl FreeList {
    fn new(len: usize) -> Self {
        Self(std::iter::once(0..len).collect())
    }

    /// The lowest that fits, since it is the likeliest to be in the caches.
    fn take(&mut self, len: usize) -> Option<Range<usize>> {
        let index = self.0.iter().position(|free| free.len() >= len)?;
        let start = self.0[index].start;
        self.0[index].start += len;
        if self.0[index].is_empty() {
            self.0.remove(index);
        }
        Some(start..start + len)
    }

    fn give_back(&mut self, mut part: Range<usize>) {
        let index = self.0.partition_point(|free| free.start < part.start);
        if self.0.get(index).is_some_and(|next| next.start == part.end) {
            part.end = self.0.remove(index).end;
        }
        match self.0[..index].last_mut() {
            Some(previous) if previous.end == part.start => previous.end = part.end,
            _ => self.0.insert(index, part),
        }
    }
}

fn map(len: usize) -> Result<MmapRaw> {
    let mapped = MmapOptions::new().len(len).map_anon().and_then(|pages| {
        // A fork must not make pages that the GPU writes copy-on-write.
        pages.advise(Advice::DontFork).map(|()| pages.into())
    });
    mapped.context(|| format!("cannot map {len} bytes for a copy of GPU memory"))
}

struct Mapped {
    pages: MmapRaw,
    free: FreeList,
}

#[derive(Default)]
pub struct Pool(Mutex<Option<Mapped>>);

impl Pool {
    fn with_mapped<T>(&self, work: impl FnOnce(&mut Mapped) -> T) -> Result<T> {
        let mut mapped = lock(&self.0);
        Ok(work(match &mut *mapped {
            Some(mapped) => mapped,
            none => none.insert(Mapped {
                pages: map(BLOCK_BYTES + THREAD_BYTES)?,
                free: FreeList::new(BLOCK_BYTES),
            }),
        }))
    }

    /// The addresses to pin, which stay mapped as long as the pool. The thread's own bytes end them.
    pub fn pinned_range(&self) -> Result<Range<usize>> {
        self.with_mapped(|Mapped { pages, .. }| {
            let start = pages.as_mut_ptr().expose_provenance();
            start..start + pages.len()
        })
    }

    pub fn take(&'static self, len: usize) -> Result<Block> {
        let rounded = len.clamp(1, BLOCK_BYTES + 1).next_multiple_of(GRANULE);
        let pinned = self.with_mapped(|Mapped { pages, free }| {
            free.take(rounded).map(|part| (pages.as_mut_ptr().wrapping_add(part.start), part))
        })?;
        let (address, origin) = match pinned {
            Some((address, part)) => (address, Origin::Pool(self, part)),
            None => map(len.max(1)).map(|own| (own.as_mut_ptr(), Origin::Own { _pages: own }))?,
        };
        Ok(Block { address: address.expose_provenance(), len, origin })
    }
}

enum Origin {
    Pool(&'static Pool, Range<usize>),
    Own { _pages: MmapRaw },
}

/// The host side of one copy.
pub struct Block {
    address: usize,
    len: usize,
    origin: Origin,
}

impl Block {
    /// Its first byte, which starts a page.
    pub fn address(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    pub(super) fn is_pinned(&self) -> bool {
        matches!(self.origin, Origin::Pool(..))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Origin::Pool(pool, part) = &self.origin
            && let Some(mapped) = &mut *lock(&pool.0)
        {
            mapped.free.give_back(part.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_join_again_in_any_order() {
        for order in [[0, 1, 2, 3], [3, 2, 1, 0], [0, 2, 1, 3], [3, 1, 0, 2], [1, 3, 2, 0]] {
            let mut free = FreeList::new(10);
            let parts = [1, 2, 3, 4].map(|len| free.take(len).unwrap());
            assert_eq!(parts, [0..1, 1..3, 3..6, 6..10]);
            for index in order {
                assert_eq!(free.take(10), None);
                free.give_back(parts[index].clone());
            }
            assert_eq!(free.take(10), Some(0..10));
        }
    }

    #[test]
    fn blocks_beyond_the_pinned_memory_are_plain() {
        let pool: &Pool = Box::leak(Box::default());
        assert!(!pool.take(BLOCK_BYTES + 1).unwrap().is_pinned());
        let all = pool.take(BLOCK_BYTES).unwrap();
        assert!(all.is_pinned() && !pool.take(1).unwrap().is_pinned());
        drop(all);
        assert!(pool.take(1).unwrap().is_pinned());
    }
}
