//! Data Direct, from ConnectX-8 on: a second PCI function of the card, on a GPU's PCIe switch,
//! through which it reaches that GPU without crossing the CPU. Only a dma-buf that libmlx5 has
//! registered for it goes that way.

use crate::api::succeeded;
use crate::sys::*;
use std::ffi::{CStr, OsStr, c_char, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use weft_core::{Report, Verdict};
use weft_loader::{Library, Symbol, Wanted};

const WANTED: Wanted = Wanted::new("libmlx5.so.1", "rdma-core (ibverbs-providers)");
/// `MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT`
pub const DATA_DIRECT_ACCESS: c_int = 1;

/// `mlx5dv_reg_dmabuf_mr`, which is `ibv_reg_dmabuf_mr` with a second set of flags.
type Register =
    unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_uint, c_int) -> *mut ibv_mr;

struct Mlx5 {
    is_supported: unsafe extern "C" fn(*mut ibv_device) -> bool,
    sysfs_path: unsafe extern "C" fn(*mut ibv_context, *mut c_char, usize) -> c_int,
    register: Register,
}

/// `None` if the library is absent, or too old for Data Direct.
static MLX5: LazyLock<Option<Mlx5>> = LazyLock::new(|| {
    // SAFETY: the library only registers itself with libibverbs, which has loaded it already on a
    // host with such a card. Each type restates the function's prototype at that version.
    unsafe {
        let library = Library::open(&WANTED, None).ok()?;
        let late = |name| Symbol::versioned(name, c"MLX5_1.25");
        Some(Mlx5 {
            is_supported: library
                .optional(Symbol::versioned(c"mlx5dv_is_supported", c"MLX5_1.8"))?,
            sysfs_path: library.optional(late(c"mlx5dv_get_data_direct_sysfs_path"))?,
            register: library.optional(late(c"mlx5dv_reg_dmabuf_mr"))?,
        })
    }
});

/// A card's Data Direct function.
pub struct DataDirect {
    /// Its directory in sysfs.
    pub function: PathBuf,
    pub register: Register,
}

impl DataDirect {
    /// The function of the card called `name`, if it has one.
    ///
    /// # Safety
    /// `context` must be open.
    pub unsafe fn find(context: *mut ibv_context, name: &str, report: &mut Report) -> Option<Self> {
        let (mlx5, mut path) = (MLX5.as_ref()?, [0_u8; libc::PATH_MAX as usize]);
        // SAFETY: the context is open, so its device lives. Only a context of this provider gets
        // the second call, which writes no more than it is told.
        let found = unsafe {
            if !(mlx5.is_supported)((*context).device) {
                return None;
            }
            succeeded((mlx5.sysfs_path)(context, path.as_mut_ptr().cast(), path.len()))
        };
        if let Err(cause) = found {
            // These come from a card with no such function, and from an older kernel.
            let usual = [libc::ENODEV, libc::EOPNOTSUPP, libc::EPROTONOSUPPORT];
            if !usual.map(Some).contains(&cause.raw_os_error()) {
                let reason = format!("off, because its function cannot be found: {cause}");
                report.add(Verdict::Warning, subject(name), reason).remedy("see `dmesg`");
            }
            return None;
        }
        let path = Path::new(OsStr::from_bytes(CStr::from_bytes_until_nul(&path).ok()?.to_bytes()));
        let function = Path::new("/sys").join(path.strip_prefix("/").unwrap_or(path));
        Some(Self { function, register: mlx5.register })
    }
}

/// What a report's findings about the card called `name` are headed with.
pub fn subject(name: &str) -> String {
    format!("Data Direct on {name}")
}
