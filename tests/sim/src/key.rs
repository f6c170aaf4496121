//! Registrations, which are checked as an RDMA card would check them.

use std::ops::Range;
use std::sync::{Arc, Weak};
use weft_core::fabric::Span;
use weft_core::{DeviceId, Memory, Result, error};

/// A registration of one range with one device, or of all memory with every device.
pub struct Key {
    scope: Option<(DeviceId, Range<usize>)>,
    life: Arc<()>,
}

/// A range of memory that the network may touch for as long as its key lives.
pub struct Loan {
    pub range: Range<usize>,
    key: Weak<()>,
}

impl Key {
    pub(crate) fn universal() -> Self {
        Self { scope: None, life: Arc::default() }
    }

    /// The addresses that it was made for, or `None` for all.
    pub fn range(&self) -> Option<Range<usize>> {
        self.scope.clone().map(|(_, range)| range)
    }

    /// Tells this registration from any other, and has no strong count once it has ended.
    pub fn life(&self) -> Weak<()> {
        Arc::downgrade(&self.life)
    }

    pub(crate) fn new(device: DeviceId, memory: &Memory<'_>) -> Self {
        let start = memory.address.addr();
        Self { scope: Some((device, start..start + memory.len)), life: Arc::default() }
    }
}

impl Loan {
    pub fn new(span: &Span<'_, Key>, device: DeviceId) -> Result<Self> {
        let start = span.address.expose_provenance();
        let covers = |(own, range): &(DeviceId, Range<usize>)| {
            *own == device && range.start <= start && start + span.len <= range.end
        };
        if !span.key.scope.as_ref().is_none_or(covers) {
            return Err(error!(Internal, "a key is for another device, or for other memory"));
        }
        Ok(Self { range: start..start + span.len, key: Arc::downgrade(&span.key.life) })
    }

    pub fn is_registered(&self) -> bool {
        self.key.strong_count() > 0
    }
}
