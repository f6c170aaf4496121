//! Exports a transport as an NCCL net plugin. See [`export_plugin!`].
//!
//! A library holds one plugin, since the symbols have fixed names, so the shim's state is static.
//! Every entry point trusts its caller for what C cannot check: a pointer that is not null is
//! valid for what NCCL's contract says it points to, and a comm or request is one of ours and live.

mod comm;
mod devices;
mod guard;
mod key;
mod logger;
mod plugin;
mod setup;
#[doc(hidden)]
pub mod shared;
#[doc(hidden)]
pub mod tables;

#[doc(hidden)]
pub use {plugin::serves, setup::offer_host_memory_only, setup::scale_speeds};

use std::ffi::c_char;
use weft_core::fabric::Fabric;
use weft_core::transport::Transport;
use weft_core::{Env, Report, Result};

/// What [`export_plugin!`] expands to names these through this crate.
#[doc(hidden)]
pub mod reexported {
    pub use weft_abi as abi;
    pub use weft_core::{Env, Report, Result, transport::Transport};
}

/// What tells one plugin from another. [`export_plugin!`] implements it.
///
/// # Safety
/// `NAME` points to a C string that never changes. It is no `&CStr`, because in the C kit only the
/// vendor's linker learns the string.
#[doc(hidden)]
pub unsafe trait Plugin {
    const NAME: *const c_char;
    fn open(env: &Env, report: &mut Report) -> Result<Box<dyn Transport>>;
}

/// Opens the engine over one fabric.
#[doc(hidden)]
pub fn open_fabric<F: Fabric>(env: &Env, report: &mut Report) -> Result<Box<dyn Transport>> {
    let known: Vec<_> = weft_engine::SETTINGS.iter().chain(F::SETTINGS).collect();
    key::check_is_read(F::SETTINGS, env)?;
    env.report_unknown(&known, report);
    Ok(Box::new(weft_engine::Engine::<F>::open(env, report)?))
}

/// Defines `ncclNetPlugin_v6` to `ncclNetPlugin_v12`. Use it once, in a `cdylib`.
///
/// The first argument is the net name, which `NCCL_NET` selects. The second is a [`Fabric`], which
/// the engine turns into a transport:
///
/// ```
/// # use weft_sim::Sim as Acme;
/// weft_export::export_plugin!("acme", Acme);
/// ```
///
/// A library that chooses among several passes `open =` and a function from `(&Env, &mut Report)`
/// to `Result<Box<dyn Transport>>` instead. That function must encrypt or fail if `WEFT_KEY_FILE`
/// is set. A fabric is refused then, unless that variable is among its settings.
///
/// The transport opens in the first `init` that succeeds and lives as long as the process. Its
/// report, its log events, its errors and its panics all go to NCCL's logger.
#[macro_export]
macro_rules! export_plugin {
    ($name:literal, open = $open:expr $(,)?) => {
        $crate::export_plugin!(
            @named match ::std::ffi::CStr::from_bytes_with_nul(concat!($name, "\0").as_bytes()) {
                Ok(name) => name.as_ptr(),
                Err(_) => panic!("a net name cannot contain a NUL"),
            },
            $open
        );
    };
    (@named $name:expr, $open:expr) => {
        const _: () = {
            #[cfg(not(panic = "unwind"))]
            compile_error!("a plugin needs panic = \"unwind\": an abort would end the user's job");

            struct WeftExported;

            // SAFETY: the name is a literal, or the constant that `WEFT_KIT_PLUGIN` defines.
            unsafe impl $crate::Plugin for WeftExported {
                const NAME: *const ::std::ffi::c_char = $name;

                fn open(
                    env: &$crate::reexported::Env,
                    report: &mut $crate::reexported::Report,
                ) -> $crate::reexported::Result<Box<dyn $crate::reexported::Transport>> {
                    $open(env, report)
                }
            }

            $crate::export_plugin!(@tables
                ncclNetPlugin_v6 NetV6 v6,
                ncclNetPlugin_v7 NetV7 v7,
                ncclNetPlugin_v8 NetV8 v8,
                ncclNetPlugin_v9 NetV9 v9,
                ncclNetPlugin_v10 NetV10 v10,
                ncclNetPlugin_v11 NetV11 v11,
                ncclNetPlugin_v12 NetV12 v12
            );
        };
    };
    ($name:literal, $fabric:ty $(,)?) => {
        $crate::export_plugin!($name, open = $crate::open_fabric::<$fabric>);
    };
    (@tables $($symbol:ident $table:ident $build:ident),+) => {$(
        #[unsafe(no_mangle)]
        static $symbol: $crate::reexported::abi::$table = $crate::tables::$build::<WeftExported>();
    )+};
}
