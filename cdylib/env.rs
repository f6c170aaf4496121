//! NCCL's env plugin, through which NCCL reads every variable if `NCCL_ENV_PLUGIN` names this file.
//! It gives the environment's value, or else the transport's default.
//!
//! NCCL starts it before anything else, and opens a communicator's network before it reads the
//! variables that have defaults. So the defaults can depend on what the transport finds.
//!
//! The tuner could not stand in for it: NCCL chooses a tuner only after it has been told whether
//! the NIC takes GPU memory, may choose another, and asks none about sends and receives.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Once, OnceLock};
use weft_bundle::JobDefault;
use weft_core::{Env, Report, Verdict, warn};

/// Whether NCCL reads its variables through this copy of the library.
static IS_LOADED: AtomicBool = AtomicBool::new(false);

/// Fixed when the transport opens or NCCL asks for one of them, whichever is first. NCCL caches
/// what it reads, so an answer must never change.
static DEFAULTS: OnceLock<Vec<(JobDefault, CString)>> = OnceLock::new();

/// Fixes the defaults, and returns `env` as NCCL will see it.
pub fn supply_defaults(env: &Env, report: &mut Report) -> Env {
    if !IS_LOADED.load(Relaxed) {
        return env.clone();
    }
    // A communicator on another network would get the defaults only on the ranks that had opened
    // Weft before it. This setting overrides every communicator's own choice.
    if !env.raw("NCCL_NET").is_some_and(|net| net.eq_ignore_ascii_case("weft")) {
        report
            .add(
                Verdict::Note,
                "env plugin",
                "it supplies nothing while NCCL may use other networks",
            )
            .remedy("set NCCL_NET=weft");
        return env.clone();
    }
    // Not inside `get_or_init`, where NCCL's other threads would wait for it with locks held.
    let mut missing = weft_bundle::missing_defaults(env);
    missing.retain(|default| JobDefault::is_nccl_variable(default.name));
    let for_c = |&default: &JobDefault| Some((default, CString::new(default.value).ok()?));
    let fixed = DEFAULTS.get_or_init(|| missing.iter().filter_map(for_c).collect());
    if fixed.is_empty() {
        let reason = match missing.is_empty() {
            true => "no default is needed here",
            false => "NCCL read its variables before it started Weft, so it has no defaults",
        };
        report.add(Verdict::Note, "env plugin", reason);
    }
    let mut env = env.clone();
    for (JobDefault { name, value, effect, .. }, _) in fixed {
        report.add(Verdict::Note, "env plugin", format!("{name}={value}, which {effect}"));
        env = env.with(name, value);
    }
    env
}

/// The default that takes the place of `given`, the environment's value of `name`, if one does.
fn default_for(name: &str, given: Option<&CStr>) -> Option<&'static CStr> {
    if !JobDefault::is_nccl_variable(name) {
        return None;
    }
    let fixed = DEFAULTS.get_or_init(Vec::new);
    let (default, value) = fixed.iter().find(|(default, _)| default.name == name)?;
    match given.filter(|given| !given.is_empty()) {
        None => Some(value),
        // The program has set it since, and the claim on GPU memory cannot be taken back.
        Some(given) if default.is_relied_on() => {
            static WARNED: Once = Once::new();
            if !given.to_bytes().eq_ignore_ascii_case(value.to_bytes()) {
                WARNED.call_once(|| {
                    warn!(
                        "{name} stays {}, on which GPUDirect relies; set it before the first \
                         communicator",
                        default.value
                    );
                });
            }
            Some(value)
        }
        Some(_) => None,
    }
}

unsafe extern "C" fn get_env(name: *const c_char) -> *const c_char {
    if name.is_null() {
        return std::ptr::null();
    }
    // SAFETY: NCCL passes a C string, and would make this same call without the plugin.
    let (name, given) = unsafe {
        let given = libc::getenv(name);
        (CStr::from_ptr(name), (!given.is_null()).then(|| CStr::from_ptr(given)))
    };
    let default = catch_unwind(|| default_for(name.to_str().ok()?, given));
    default.ok().flatten().or(given).map_or(std::ptr::null(), CStr::as_ptr)
}

/// It cannot fail, which to NCCL would be fatal.
extern "C" fn init_v1(_major: u8, _minor: u8, _patch: u8, _suffix: *const c_char) -> c_int {
    IS_LOADED.store(true, Relaxed);
    0
}

extern "C" fn init_v2(
    major: u8,
    minor: u8,
    patch: u8,
    suffix: *const c_char,
    _logger: *const c_void,
) -> c_int {
    init_v1(major, minor, patch, suffix)
}

extern "C" fn finalize() -> c_int {
    IS_LOADED.store(false, Relaxed);
    0
}

#[repr(C)]
struct Table<Init> {
    name: *const c_char,
    init: Init,
    finalize: extern "C" fn() -> c_int,
    get_env: unsafe extern "C" fn(*const c_char) -> *const c_char,
}

// SAFETY: its one data pointer is to a constant string.
unsafe impl<Init: Sync> Sync for Table<Init> {}

#[unsafe(export_name = "ncclEnvPlugin_v1")]
static V1: Table<extern "C" fn(u8, u8, u8, *const c_char) -> c_int> =
    Table { name: c"weft".as_ptr(), init: init_v1, finalize, get_env };

#[unsafe(export_name = "ncclEnvPlugin_v2")]
static V2: Table<extern "C" fn(u8, u8, u8, *const c_char, *const c_void) -> c_int> =
    Table { name: c"weft".as_ptr(), init: init_v2, finalize, get_env };
