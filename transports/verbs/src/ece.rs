//! Enhanced connection establishment, by which two NICs of one vendor agree on features such as
//! congestion control, selective repeat and adaptive routing.
//!
//! The end that dials offers its options. The other sets them, connects, and answers with those
//! that its NIC kept, which the first then sets too. A NIC must be told before it is connected.

use crate::api::{Api, ibv_ece, succeeded};
use crate::sys::ibv_qp;
use std::io;

/// A vendor's options.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ece {
    pub vendor: u32,
    pub options: u32,
}

impl Ece {
    /// Vendor 0 stands for none, as in libibverbs.
    pub fn new(vendor: u32, options: u32) -> Option<Self> {
        (vendor != 0).then_some(Self { vendor, options })
    }

    /// What `pair` could use or, once it is connected, does use.
    ///
    /// # Safety
    /// The queue pair must exist.
    pub unsafe fn query(api: &Api, pair: *mut ibv_qp) -> io::Result<Option<Self>> {
        let (Some(query), mut ece) = (api.query_ece, ibv_ece::default()) else { return Ok(None) };
        // SAFETY: the pair exists, and the call fills one structure.
        let is_filled = is_supported(unsafe { query(pair, &mut ece) })?;
        Ok(Self::new(ece.vendor_id, ece.options).filter(|_| is_filled))
    }

    /// Asks that `pair` use these options. Returns whether it has any such feature.
    ///
    /// # Safety
    /// The queue pair must exist.
    pub unsafe fn set(self, api: &Api, pair: *mut ibv_qp) -> io::Result<bool> {
        let Some(set) = api.set_ece else { return Ok(false) };
        let mut ece = ibv_ece { vendor_id: self.vendor, options: self.options, comp_mask: 0 };
        // SAFETY: the pair exists, and the call uses one structure.
        is_supported(unsafe { set(pair, &mut ece) })
    }
}

fn is_supported(status: i32) -> io::Result<bool> {
    succeeded(status).map(|()| true).or_else(|cause| match cause.raw_os_error() {
        Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS) => Ok(false),
        _ => Err(io::Error::other(format!("{cause} in ECE, which NCCL_IB_ECE_ENABLE=0 turns off"))),
    })
}
