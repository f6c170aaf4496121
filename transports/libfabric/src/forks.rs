//! Keeps the EFA provider from aborting the job when it forks, as a data loader does.
//!
//! Before Linux 5.13 and rdma-core 35, a fork can take registered pages away from the parent unless
//! libibverbs has been told to prevent that. The provider looks once, as it starts, and otherwise
//! installs a fork handler that aborts. `FI_EFA_FORK_SAFE` would have it tell libibverbs. A plugin
//! may not set a variable, so Weft tells libibverbs first.

use std::ffi::c_int;
use weft_core::{Env, Result, error};
use weft_loader::{Library, Wanted};

const VERBS: Wanted = Wanted::new("libibverbs.so.1", "libibverbs (Debian's libibverbs1)");
const IBV_FORK_DISABLED: c_int = 0;
/// The provider takes either to mean that the job does not fork, and then refuses the protection.
const HUGE_PAGES: [&str; 2] = ["RDMAV_HUGEPAGES_SAFE", "FI_EFA_USE_HUGE_PAGE"];

type Call = unsafe extern "C" fn() -> c_int;

/// Must come before the first `fi_getinfo`. An error says why a fork would not be safe.
pub fn prepare(libfabric: &Library, env: &Env) -> Result<()> {
    // SAFETY: libibverbs does nothing at load time but register its providers. Both functions have
    // this type, and neither has a precondition.
    unsafe {
        let separate;
        // Unless its providers are libraries of their own, libfabric has brought its libibverbs.
        let verbs = if libfabric.optional::<Call>(c"ibv_fork_init").is_some() {
            libfabric
        } else {
            separate = Library::open(&VERBS, None)?;
            &separate
        };
        let status = verbs.optional::<Call>(c"ibv_is_fork_initialized");
        if status.is_some_and(|status| status() != IBV_FORK_DISABLED) {
            return Ok(());
        }
        let is_set = |name: &&str| env.get(name).is_some_and(|value| value != "0");
        if let Some(name) = HUGE_PAGES.into_iter().find(is_set) {
            return Err(error!(Usage, "{name} rules out the protection that this kernel needs"));
        }
        match verbs.required::<Call>(c"ibv_fork_init")?() {
            0 => Ok(()),
            _ => Err(error!(
                System,
                "another library registered memory before Weft could prevent it"
            )),
        }
    }
}
