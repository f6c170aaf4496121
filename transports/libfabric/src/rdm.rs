//! A reliable datagram endpoint, with its completion queue and its table of peers.

use crate::api::{Api, Object, call, text};
use crate::compat::Grown;
use crate::domain::Domain;
use crate::sys::*;
use std::ffi::{c_int, c_void};
use std::{mem, ptr};
use weft_core::{Error, Result, error};
use weft_loader::keeping_signals;
use weft_mux::PeerHandle;

/// Longer than any provider's address.
const MAX_ADDRESS: usize = 512;
/// The most that some devices allow. Providers refuse work before their queue overflows.
const MAX_COMPLETIONS: usize = 16_384;

/// A setting of an endpoint that is not yet enabled.
#[derive(Clone, Copy)]
pub enum Setting {
    Int(c_int, c_int),
    Bool(c_int, bool),
}

/// A failed operation.
pub struct Failure {
    /// Null for an injected one.
    pub context: *mut c_void,
    /// `None` if it was cancelled.
    pub error: Option<Error>,
}

pub struct RdmEndpoint {
    // The endpoint goes before what is bound to it.
    pub object: Object<fid_ep>,
    completions: Object<fid_cq>,
    peers: Object<fid_av>,
    api: Api,
    named_by_string: bool,
}

impl RdmEndpoint {
    /// Opens one that is not yet enabled.
    ///
    /// # Safety
    /// The domain must outlive it.
    pub unsafe fn open(domain: &mut Domain) -> Result<Self> {
        let (raw, offer, none) = (domain.open()?, &domain.offer, ptr::null_mut());
        let (api, (sends, receives)) = (offer.api, offer.depths());
        // SAFETY: all zeros are valid attributes, and each object starts with a `fid`. The
        // shared-memory provider, which EFA also uses, installs signal handlers here.
        keeping_signals(|| unsafe {
            let size = sends.saturating_add(receives).min(MAX_COMPLETIONS);
            let mut queue = fi_cq_attr { size, format: FI_CQ_FORMAT_DATA, ..mem::zeroed() };
            let mut table = fi_av_attr { type_: offer.domain().av_type, ..mem::zeroed() };
            let endpoint = Self {
                completions: api.open("fi_cq_open", |new| {
                    call!(raw, ops.cq_open(raw, &mut queue, new, none))
                })?,
                peers: api.open("fi_av_open", |new| {
                    call!(raw, ops.av_open(raw, &mut table, new, none))
                })?,
                object: api.open("fi_endpoint", |new| {
                    call!(raw, ops.endpoint(raw, domain.terms.raw(), new, none))
                })?,
                api,
                named_by_string: offer.info().addr_format == FI_ADDR_STR,
            };
            let fid = endpoint.object.fid();
            let bind = |to, flags| api.check("fi_ep_bind", call!(fid, ops.bind(fid, to, flags)));
            bind(endpoint.completions.fid(), (FI_SEND | FI_RECV).into())?;
            bind(endpoint.peers.fid(), 0)?;
            Ok(endpoint)
        })
    }

    /// Returns libfabric's status, because its callers tell "unknown" from "refused".
    pub fn set(&self, setting: Setting) -> c_int {
        let (name, value, len) = match &setting {
            Setting::Int(name, value) => (*name, ptr::from_ref(value).cast(), size_of_val(value)),
            Setting::Bool(name, value) => (*name, ptr::from_ref(value).cast(), size_of_val(value)),
        };
        let (object, level) = (&self.object, FI_OPT_ENDPOINT as _);
        // SAFETY: the pointer and the length describe the value.
        unsafe { call!(object.raw(), ops.setopt(object.fid(), level, name, value, len)) }
    }

    /// A boolean option, if the provider knows it.
    pub fn get(&self, name: c_int) -> Option<bool> {
        let (object, level, mut value, mut len) = (&self.object, FI_OPT_ENDPOINT as _, 0u8, 1);
        let room = (&raw mut value).cast();
        // SAFETY: the pointer and the length describe the value.
        let status: c_int =
            unsafe { call!(object.raw(), ops.getopt(object.fid(), level, name, room, &mut len)) };
        (status == 0).then_some(value != 0)
    }

    pub fn enable(&self) -> Result<()> {
        let fid = self.object.fid();
        // SAFETY: this command takes no argument.
        let status = unsafe { call!(fid, ops.control(fid, FI_ENABLE as _, ptr::null_mut())) };
        self.api.check("fi_enable", status)
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        let (object, mut address, mut len) = (&self.object, vec![0u8; MAX_ADDRESS], MAX_ADDRESS);
        let start = address.as_mut_ptr().cast();
        // SAFETY: `len` keeps the provider within `address`.
        let status = unsafe { call!(object.raw(), cm.getname(object.fid(), start, &mut len)) };
        address.truncate(len);
        self.api.check("fi_getname", status).map(|()| address)
    }

    pub fn connect(&self, address: &[u8]) -> Result<PeerHandle> {
        let fits = match self.named_by_string {
            true => address.len() <= MAX_ADDRESS && address.contains(&0),
            false => address.len() == self.address()?.len(),
        };
        if !fits {
            return Err(error!(Remote, "the peer's address is of another kind than this device's"));
        }
        // Words, because providers read it as a struct.
        let (mut padded, mut peer) = ([0u64; MAX_ADDRESS / 8], 0);
        let (table, start) = (self.peers.raw(), padded.as_mut_ptr());
        // SAFETY: the address fits `padded`, and is as long as the provider expects.
        let inserted: c_int = unsafe {
            ptr::copy_nonoverlapping(address.as_ptr(), start.cast(), address.len());
            call!(table, ops.insert(table, start.cast(), 1, &mut peer, 0, ptr::null_mut()))
        };
        self.api.check("fi_av_insert", inserted)?;
        (inserted == 1)
            .then_some(PeerHandle(peer))
            .ok_or_else(|| error!(Remote, "fi_av_insert did not take the peer's address"))
    }

    /// Advances the provider, and takes some completions or else one failure.
    #[inline]
    pub fn poll<'a>(
        &self,
        room: &'a mut [mem::MaybeUninit<fi_cq_data_entry>],
    ) -> Result<(&'a [fi_cq_data_entry], Option<Failure>)> {
        let (queue, first) = (self.completions.raw(), room.as_mut_ptr());
        // SAFETY: the queue has this format, and fills as many entries as it says.
        unsafe {
            let count: isize = call!(queue, ops.read(queue, first.cast(), room.len()));
            match -count as c_int {
                ..=0 => Ok((std::slice::from_raw_parts(first.cast(), count as usize), None)),
                libc::EAGAIN => Ok((&[], None)),
                code if code == FI_EAVAIL as c_int => Ok((&[], self.read_failure()?)),
                code => Err(self.api.error("fi_cq_read", code)),
            }
        }
    }

    fn read_failure(&self) -> Result<Option<Failure>> {
        let (queue, mut detail) = (self.completions.raw(), [0; 256]);
        // SAFETY: all zeros are a valid entry, which asks the provider to keep the error's data
        // until the next read. The description is terminated.
        unsafe {
            let mut entry = Grown::new(mem::zeroed::<fi_cq_err_entry>());
            let count: isize = call!(queue, ops.readerr(queue, entry.as_mut_ptr(), 0));
            if count == 0 || count == -libc::EAGAIN as isize {
                return Ok(None);
            }
            self.api.check("fi_cq_readerr", count as c_int)?;
            let fi_cq_err_entry { op_context: context, err, prov_errno, err_data, .. } = entry.0;
            let error = (err.abs() != libc::ECANCELED).then(|| {
                let (room, len) = (detail.as_mut_ptr(), detail.len() - 1);
                let describe = (*(*queue).ops).strerror.filter(|_| prov_errno != 0);
                let detail = describe.map(|it| text(it(queue, prov_errno, err_data, room, len)));
                let error = self.api.error("a transfer failed", err.abs());
                match detail.filter(|detail| !error.to_string().contains(detail)) {
                    Some(detail) => error!(Remote, "{error} ({detail})"),
                    None => error!(Remote, "{error}"),
                }
            });
            Ok(Some(Failure { context, error }))
        }
    }
}
