use weft_core::fabric::{SLOTS, Target};

/// Finds the slot whose staging buffer a write has gone to.
#[derive(Default)]
pub struct StagedTargets {
    /// The slots that are staged, sorted by their targets.
    sorted: Vec<u8>,
    /// By slot. Empty until one is staged.
    targets: Vec<Target>,
}

impl StagedTargets {
    /// How many of the staged slots start at or before `target`.
    #[inline]
    fn count_up_to(&self, target: Target) -> usize {
        self.sorted.partition_point(|&slot| {
            let start = self.targets[usize::from(slot)];
            (start.key, start.address) <= (target.key, target.address)
        })
    }

    #[inline]
    pub fn insert(&mut self, slot: u8, start: Target) {
        self.targets.resize(SLOTS, Target::default());
        self.targets[usize::from(slot)] = start;
        self.sorted.insert(self.count_up_to(start), slot);
    }

    #[inline]
    pub fn remove(&mut self, slot: u8) {
        let Some(&start) = self.targets.get(usize::from(slot)) else { return };
        let candidates = &self.sorted[..self.count_up_to(start)];
        if let Some(position) = candidates.iter().rposition(|&staged| staged == slot) {
            self.sorted.remove(position);
        }
    }

    /// The only slot that `target` can lie in, and its offset there. That may be past the end.
    #[inline]
    pub fn find(&self, target: Target) -> Option<(u8, usize)> {
        let slot = *self.sorted[..self.count_up_to(target)].last()?;
        let start = self.targets[usize::from(slot)];
        (start.key == target.key).then(|| (slot, (target.address - start.address) as usize))
    }
}
