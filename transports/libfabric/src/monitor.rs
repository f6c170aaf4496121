//! Keeps the verbs provider from rewriting the C library under the job's threads.
//!
//! Its registration cache learns of freed memory from a monitor. The default one overwrites the
//! start of `munmap`, `madvise` and `brk` as the first domain opens, and restores it as the last
//! one closes. A thread that is in one of those calls then returns into the middle of an
//! instruction. Weft registers each buffer itself and needs no cache, so it gives the library a
//! monitor that watches nothing. What cannot be watched is registered without being cached.

use crate::api::{Api, Version, call};
use crate::sys::*;
use std::ffi::{c_int, c_void};
use std::{mem, ptr};
use weft_core::{Env, Result, info};

static WATCH_NOTHING: fi_ops_mem_monitor = fi_ops_mem_monitor {
    size: size_of::<fi_ops_mem_monitor>(),
    start: Some(start),
    stop: Some(stop),
    subscribe: Some(subscribe),
    unsubscribe: Some(unsubscribe),
    valid: Some(valid),
};

/// It succeeds because all of the process shares the monitor, and some providers open no domain
/// without one.
extern "C" fn start(_: *mut fid_mem_monitor) -> c_int {
    0
}

extern "C" fn stop(_: *mut fid_mem_monitor) {}

extern "C" fn subscribe(_: *mut fid_mem_monitor, _: *const c_void, _: usize) -> c_int {
    -libc::ENOSYS
}

extern "C" fn unsubscribe(_: *mut fid_mem_monitor, _: *const c_void, _: usize) {}

extern "C" fn valid(_: *mut fid_mem_monitor, _: *const c_void, _: usize) -> bool {
    false
}

/// Replaces the default monitor, unless the user has chosen one.
///
/// Other providers keep theirs. The socket ones have no cache, nor has `efa` for a caller that
/// registers its memory, while `cxi` and `opx` depend on theirs for every transfer.
pub fn avoid_patching_libc(api: Api, provider: &str, env: &Env) {
    if provider.starts_with("verbs")
        && env.get("FI_MR_CACHE_MONITOR").is_none()
        && let Err(error) = import(api)
    {
        // One is at work already, such as MPI's or ours from an earlier communicator.
        info!("libfabric keeps its memory monitor: {error}");
    }
}

fn import(api: Api) -> Result<()> {
    // SAFETY: all zeros are a valid monitor, and the library only reads its table. Once it has
    // taken the monitor, that is never freed.
    unsafe {
        let cache = api.open("fi_open", |new| {
            let (name, none) = (c"mr_cache".as_ptr(), ptr::null_mut());
            (api.open_by_name)(Version::OLDEST.0, name, none, 0, 0, new, none)
        })?;
        let monitor = Box::into_raw(Box::new(fid_mem_monitor {
            fid: fid { fclass: FI_CLASS_MEM_MONITOR as _, ..mem::zeroed() },
            export_ops: (&raw const WATCH_NOTHING).cast_mut(),
            import_ops: ptr::null_mut(),
        }));
        let status = call!(cache.fid(), ops.bind(cache.fid(), monitor.cast(), 0));
        api.check("fi_import_fid", status).inspect_err(|_| drop(Box::from_raw(monitor)))
    }
}
