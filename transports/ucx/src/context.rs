//! A UCP context, and what it says about itself.

use crate::api::{OLDEST, Ucp};
use crate::sys::*;
use std::ffi::{CStr, CString};
use std::{io, mem, ptr};
use weft_core::{Context as _, Memory, MemoryKind, Result, error};
use weft_loader::keeping_signals;

/// One transport on one device, such as `rc_verbs` on `mlx5_0:1`.
#[derive(Debug, PartialEq)]
pub struct Resource {
    pub transport: String,
    pub device: String,
    /// The context's number for the memory domain, which is what memory is registered with.
    pub domain: u32,
}

pub struct Context {
    pub ucp: Ucp,
    pub raw: ucp_context_h,
}

impl Context {
    /// Opens one with the user's `UCX_` settings, and `overrides` on top. Only one that `flushes`
    /// can read.
    pub fn open(ucp: Ucp, overrides: &[(&CStr, &str)], flushes: bool) -> Result<Self> {
        let (mut config, mut raw) = (ptr::null_mut(), ptr::null_mut());
        let reads = if flushes { UCP_FEATURE_RMA } else { 0 };
        // SAFETY: the strings are terminated, all zeros are valid parameters, and the
        // configuration is released once, after its last use. UCX loads its modules here.
        keeping_signals(|| unsafe {
            let read = (ucp.ucp_config_read)(ptr::null(), ptr::null(), &mut config);
            ucp.check("ucp_config_read", read)
                .map_err(|error| error!(Usage, "{error}; check the UCX_ variables"))?;
            let changed = overrides.iter().try_for_each(|(name, value)| {
                let value = CString::new(*value).unwrap_or_default();
                let status = (ucp.ucp_config_modify)(config, name.as_ptr(), value.as_ptr());
                ucp.check("ucp_config_modify", status)
            });
            let params = ucp_params_t {
                field_mask: UCP_PARAM_FIELD_FEATURES.into(),
                features: (UCP_FEATURE_TAG | UCP_FEATURE_AM | reads).into(),
                ..mem::zeroed()
            };
            let opened = changed.and_then(|()| {
                let status = (ucp.ucp_init_version)(OLDEST.0, OLDEST.1, &params, config, &mut raw);
                ucp.check("ucp_init", status)
            });
            (ucp.ucp_config_release)(config);
            opened.map(|()| Self { ucp, raw })
        })
    }

    pub fn knows_cuda(&self) -> bool {
        // SAFETY: all zeros are valid attributes, and the mask limits what is stored.
        unsafe {
            let field_mask = UCP_ATTR_FIELD_MEMORY_TYPES.into();
            let mut attributes = ucp_context_attr_t { field_mask, ..mem::zeroed() };
            (self.ucp.ucp_context_query)(self.raw, &mut attributes);
            attributes.memory_types & 1 << UCS_MEMORY_TYPE_CUDA != 0
        }
    }

    /// What `UCX_TLS` and `UCX_NET_DEVICES` have left. UCP tells this only in its printout.
    pub fn resources(&self) -> Result<Vec<Resource>> {
        // SAFETY: the context and the stream are open.
        let printout = printout(|to| unsafe { (self.ucp.ucp_context_print_info)(self.raw, to) });
        Ok(printout.context(|| "cannot list UCX's devices")?.lines().filter_map(resource).collect())
    }

    /// # Safety
    /// The memory must stay mapped until [`unmap`](Self::unmap).
    pub unsafe fn map(&self, memory: Memory<'_>) -> Result<ucp_mem_h> {
        let params = ucp_mem_map_params_t {
            field_mask: (UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE)
                .into(),
            address: memory.address.cast(),
            length: memory.len,
            flags: 0,
            prot: 0,
            memory_type: memory_type(memory.kind),
        };
        let mut mapping = ptr::null_mut();
        // SAFETY: the context is open, and `map` requires the memory to outlive the mapping.
        let status = unsafe { (self.ucp.ucp_mem_map)(self.raw, &params, &mut mapping) };
        self.ucp.check("ucp_mem_map", status).map(|()| mapping).map_err(|error| {
            error!(System, "{error}; check the limit on locked memory with `ulimit -l`")
        })
    }

    /// # Safety
    /// `mapping` must be this context's, and out of use.
    pub unsafe fn unmap(&self, mapping: ucp_mem_h) {
        // SAFETY: `unmap` requires an unused mapping of this context.
        unsafe { (self.ucp.ucp_mem_unmap)(self.raw, mapping) };
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: its workers and mappings are gone.
        unsafe { (self.ucp.ucp_cleanup)(self.raw) };
    }
}

#[inline]
pub fn memory_type(kind: MemoryKind) -> ucs_memory_type_t {
    match kind {
        MemoryKind::Host => UCS_MEMORY_TYPE_HOST,
        MemoryKind::Cuda => UCS_MEMORY_TYPE_CUDA,
    }
}

/// What `print` writes to the stream that it is given.
fn printout(print: impl FnOnce(*mut FILE)) -> io::Result<String> {
    let (mut start, mut len) = (ptr::null_mut(), 0);
    // SAFETY: once the stream is closed, `start` and `len` describe memory that is ours.
    unsafe {
        let stream = libc::open_memstream(&mut start, &mut len);
        if stream.is_null() {
            return Err(io::Error::last_os_error());
        }
        print(stream.cast());
        libc::fclose(stream);
        let text =
            String::from_utf8_lossy(std::slice::from_raw_parts(start.cast(), len)).into_owned();
        libc::free(start.cast());
        Ok(text)
    }
}

/// Reads a line such as `#  resource 1  :  md 0  dev 1  flags -- tcp/lo`.
fn resource(line: &str) -> Option<Resource> {
    let mut words = line.split_whitespace().skip_while(|word| *word != "resource");
    let domain = words.by_ref().skip_while(|word| *word != "md").nth(1)?.parse().ok()?;
    let (transport, device) = words.find_map(|word| word.split_once('/'))?;
    Some(Resource { transport: transport.into(), device: device.into(), domain })
}
