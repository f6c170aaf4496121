//! A put, as each end of a link sees it.

/// Where a put goes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PutHeader {
    pub slot: u8,
    pub len: u32,
    pub offset: u32,
    pub stamp: u32,
    /// The sender finds that the network limits the link, so nothing is gained by hurrying.
    pub is_network_bound: bool,
}

/// A put that is yet to be written.
#[derive(Clone, Copy)]
pub struct Outgoing {
    pub header: PutHeader,
    pub source: usize,
    pub op: u32,
    /// The source stays unchanged until the put has landed, and not just until it is sent.
    pub may_lend: bool,
    /// Its destination [is polled](Destination::is_polled).
    pub is_polled: bool,
    /// Of the whole source, if it was summed while the put waited.
    pub checksum: Option<u32>,
}

/// Where a put lands.
#[derive(Clone, Copy)]
pub struct Destination {
    pub address: usize,
    /// The GPU may read it while it fills. So each frame is read aside and checked, and only then
    /// placed by `copy_in_order`: no CPU promises the order of the kernel's copy.
    pub is_polled: bool,
}
