//! Work requests, and the ids by which their completions are told apart.

use crate::api::Zeroed;
use crate::sys::*;
use weft_core::fabric::Target;

/// What a work request is for.
pub mod kind {
    pub const NOTE: u8 = 0;
    pub const CONTROL_SEND: u8 = 1;
    pub const LANDING: u8 = 2;
    pub const PUT: u8 = 3;
    pub const FLUSH: u8 = 4;
}

/// A work request's id. It is all of a failed completion that can be trusted.
#[derive(Clone, Copy)]
pub struct Id {
    pub kind: u8,
    pub lane: u8,
    /// A receive's slot, a flush's `op`, or how many sends its queue has had, this one included.
    pub number: u32,
}

impl Id {
    #[inline]
    pub fn encode(self) -> u64 {
        u64::from(self.number) << 32 | u64::from(self.lane) << 8 | u64::from(self.kind)
    }

    #[inline]
    pub fn of(completion: &ibv_wc) -> Self {
        let id = completion.wr_id;
        Self { kind: id as u8, lane: (id >> 8) as u8, number: (id >> 32) as u32 }
    }
}

/// A request with one buffer, which the caller points it to.
#[inline]
pub fn request(id: Id, opcode: ibv_wr_opcode, send_flags: u32) -> ibv_send_wr {
    ibv_send_wr { wr_id: id.encode(), num_sge: 1, opcode, send_flags, ..Zeroed::zeroed() }
}

/// Names the remote memory of a read or a write.
#[inline]
pub fn set_remote(request: &mut ibv_send_wr, target: Target) {
    request.wr.rdma.remote_addr = target.address;
    request.wr.rdma.rkey = target.key as u32;
}

#[inline]
pub fn buffer(address: *const u8, len: usize, key: u32) -> ibv_sge {
    ibv_sge { addr: address.expose_provenance() as u64, length: len as u32, lkey: key }
}

#[inline]
pub fn flag_if(condition: bool, flag: u32) -> u32 {
    if condition { flag } else { 0 }
}
