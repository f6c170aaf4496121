//! Tells RCCL, AMD's port of NCCL, from NCCL. It calls the same tables under the same names.

use std::ffi::{CStr, c_int, c_void};

/// Whether the process has loaded RCCL, or has loaded this library under RCCL's name for it.
///
/// It opens nothing, since the dynamic loader may be the caller.
pub fn is_loaded() -> bool {
    unsafe extern "C" fn is_rccl(
        object: *mut libc::dl_phdr_info,
        _: usize,
        _: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a whole entry, whose name is terminated and may be empty.
        let path = unsafe { CStr::from_ptr((*object).dlpi_name) }.to_bytes();
        let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        file.starts_with(b"librccl").into()
    }
    // SAFETY: the callback only reads its entry. The walk returns the first answer that is not 0.
    unsafe { libc::dl_iterate_phdr(Some(is_rccl), std::ptr::null_mut()) != 0 }
}
