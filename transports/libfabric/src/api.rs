//! The library's few exported functions, and the means to call the rest through its tables.

use crate::sys::{self, fi_fabric_attr, fi_info, fid, fid_fabric};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::ptr::{self, NonNull};
use weft_core::{Error, ErrorKind, Report, Result, Verdict, error};
use weft_loader::{Library, Symbol, Wanted};

const WANTED: Wanted = Wanted::new("libfabric.so.1", "libfabric (Debian's libfabric1)")
    .prefix_setting("WEFT_LIBFABRIC_PREFIX");

/// A release of the interface, in libfabric's encoding.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32);

impl Version {
    pub const OLDEST: Self = Self(1 << 16 | 15);
    /// The first whose shared-memory provider takes no lock in a peer's memory to send.
    pub const LOCK_FREE_SHM: Self = Self(2 << 16 | 5);
    /// The first with dma-buf, and the newest whose rules this crate follows.
    pub const DMABUF: Self = Self(1 << 16 | 20);
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 >> 16, self.0 & 0xffff)
    }
}

type Text = *const c_char;
type GetInfo =
    unsafe extern "C" fn(u32, Text, Text, u64, *const fi_info, *mut *mut fi_info) -> c_int;
type OpenByName =
    unsafe extern "C" fn(u32, Text, *mut c_void, usize, u64, *mut *mut fid, *mut c_void) -> c_int;

#[derive(Clone, Copy)]
pub struct Api {
    /// The release that is loaded.
    pub version: Version,
    pub getinfo: GetInfo,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    pub open_by_name: OpenByName,
    strerror: unsafe extern "C" fn(c_int) -> Text,
}

// Never used, so nothing is linked: it has the compiler check the types against the bindings.
const _: Api = Api {
    version: Version::OLDEST,
    getinfo: sys::fi_getinfo,
    freeinfo: sys::fi_freeinfo,
    dupinfo: sys::fi_dupinfo,
    fabric: sys::fi_fabric,
    open_by_name: sys::fi_open,
    strerror: sys::fi_strerror,
};

impl Api {
    pub fn load(prefix: Option<&Path>, report: &mut Report) -> Result<(Self, Library)> {
        // SAFETY: the user chose this library, and each function has the type of its field in
        // the symbol version that matches the bindings.
        unsafe {
            let library = Library::open(&WANTED, prefix)?;
            let version = Version(library.required::<extern "C" fn() -> u32>(c"fi_version")?());
            let (path, oldest) = (library.path().display(), Version::OLDEST);
            if version < oldest {
                return Err(error!(
                    System,
                    "{path} is libfabric {version}, and {oldest} or later is needed; upgrade it, \
                     or set WEFT_LIBFABRIC_PREFIX to a newer one"
                ));
            }
            report.add(Verdict::Note, "libfabric", format!("version {version}, from {path}"));
            let api = Self {
                version,
                getinfo: library.required(Symbol::versioned(c"fi_getinfo", c"FABRIC_1.3"))?,
                freeinfo: library.required(Symbol::versioned(c"fi_freeinfo", c"FABRIC_1.3"))?,
                dupinfo: library.required(Symbol::versioned(c"fi_dupinfo", c"FABRIC_1.3"))?,
                fabric: library.required(Symbol::versioned(c"fi_fabric", c"FABRIC_1.1"))?,
                open_by_name: library.required(c"fi_open")?,
                strerror: library.required(c"fi_strerror")?,
            };
            Ok((api, library))
        }
    }

    /// Explains the positive error `code` of `call`.
    #[cold]
    pub fn error(&self, call: &str, code: c_int) -> Error {
        let remedy = match code {
            libc::ENOMEM => "; check the limit on locked memory with `ulimit -l`",
            libc::EMFILE => "; raise the descriptor limit with `ulimit -n`",
            _ => "",
        };
        // SAFETY: it gives a static string for any code.
        let text = unsafe { text((self.strerror)(code)) };
        Error::new(ErrorKind::System, format!("{call}: {text}{remedy}"))
    }

    pub fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status < 0 { Err(self.error(call, -status)) } else { Ok(()) }
    }

    /// Runs `open`, which stores a new object through its argument.
    ///
    /// # Safety
    /// `T` must start with a `fid`.
    pub unsafe fn open<T>(
        &self,
        call: &str,
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<Object<T>> {
        let mut object = ptr::null_mut();
        self.check(call, open(&raw mut object))?;
        NonNull::new(object).map(Object).ok_or_else(|| error!(System, "{call} gave no object"))
    }
}

/// # Safety
/// `pointer` must be null or point to a terminated string.
pub unsafe fn text(pointer: Text) -> String {
    // SAFETY: it is not null here, so it points to a terminated string.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}

/// An open object of the library's. Dropping it closes it.
pub struct Object<T>(NonNull<T>);

// SAFETY: under `FI_THREAD_DOMAIN` any thread may use a domain's objects, one at a time.
unsafe impl<T> Send for Object<T> {}

impl<T> Object<T> {
    #[inline]
    pub fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }

    #[inline]
    pub fn fid(&self) -> *mut fid {
        self.0.as_ptr().cast()
    }
}

/// Calls `function` in the table at `object.table`, as the headers' inline functions do. It gives
/// `-FI_ENOSYS` for an empty entry.
macro_rules! call {
    ($object:expr, $table:ident . $function:ident ($($argument:expr),* $(,)?)) => {
        match (*(*$object).$table).$function {
            Some(function) => function($($argument),*),
            None => -libc::ENOSYS as _,
        }
    };
}
pub(crate) use call;

impl<T> Object<T> {
    /// Like dropping it, but says whether the provider has let go of it.
    pub fn close(self) -> bool {
        // SAFETY: it is not dropped.
        unsafe { ManuallyDrop::new(self).close_in_place() }
    }

    /// # Safety
    /// The object must not be used afterwards.
    unsafe fn close_in_place(&mut self) -> bool {
        // SAFETY: the object is open, and its owner has closed those that depend on it.
        let status: c_int = unsafe { call!(self.fid(), ops.close(self.fid())) };
        if status != 0 {
            weft_core::info!("libfabric could not close an object (error {status})");
        }
        status == 0
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { self.close_in_place() };
    }
}
