use crate::keeping_signals;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};
use std::{env, fmt, mem};
use weft_core::{Error, Result, error};

/// A library to look for, with what an error should say about it.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    soname: &'static str,
    package: &'static str,
    setting: Option<&'static str>,
    companions: &'static [&'static str],
}

impl Wanted {
    /// The library `soname`. `package` completes the advice "install ...".
    pub const fn new(soname: &'static str, package: &'static str) -> Self {
        Self { soname, package, setting: None, companions: &[] }
    }

    /// Names the setting from which the prefix comes.
    #[must_use]
    pub const fn prefix_setting(mut self, setting: &'static str) -> Self {
        self.setting = Some(setting);
        self
    }

    /// Names the libraries of the same package that it depends on, lowest first. Under a prefix
    /// they are taken from beside it, so that two installations are not mixed.
    #[must_use]
    pub const fn companions(mut self, sonames: &'static [&'static str]) -> Self {
        self.companions = sonames;
        self
    }

    /// The directory under `prefix` that holds the library.
    fn directory(&self, prefix: &Path) -> Result<PathBuf> {
        let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
        let mut directories = ["lib", "lib64", &multiarch, "."].into_iter().map(|d| prefix.join(d));
        directories.find(|directory| directory.join(self.soname).exists()).ok_or_else(|| {
            error!(
                Usage,
                "{}={} holds no {}, nor does its lib, lib64 or {multiarch}; name the directory \
                 where {} is installed",
                self.setting.unwrap_or("prefix"),
                prefix.display(),
                self.soname,
                self.package
            )
        })
    }

    fn explain(&self, file: &Path, reason: &str) -> Error {
        let (file, package) = (file.display().to_string(), self.package);
        match reason.strip_suffix(": cannot open shared object file: No such file or directory") {
            Some(missing) if missing == file => {
                let place =
                    self.setting.map_or("add its directory to LD_LIBRARY_PATH".into(), |s| {
                        format!("set {s} to where it is installed")
                    });
                error!(System, "{file} is not found; install {package}, or {place}")
            }
            Some(missing) => error!(
                System,
                "{file} needs the library {missing}, which is not found; install it, or add its \
                 directory to LD_LIBRARY_PATH"
            ),
            None => error!(System, "cannot load {file} ({reason}); reinstall {package}"),
        }
    }
}

/// A symbol's name. A bare `&CStr` takes the library's default version.
#[derive(Clone, Copy, Debug)]
pub struct Symbol<'a> {
    name: &'a CStr,
    version: Option<&'a CStr>,
}

impl<'a> Symbol<'a> {
    /// The symbol as it was at `version`, whatever the library has added since.
    pub const fn versioned(name: &'a CStr, version: &'a CStr) -> Self {
        Self { name, version: Some(version) }
    }
}

impl<'a> From<&'a CStr> for Symbol<'a> {
    fn from(name: &'a CStr) -> Self {
        Self { name, version: None }
    }
}

impl fmt::Display for Symbol<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name.to_string_lossy())?;
        self.version.iter().try_for_each(|version| write!(f, "@{}", version.to_string_lossy()))
    }
}

/// A loaded library. It is never unloaded, so what comes from it lasts as long as the process.
#[derive(Debug)]
pub struct Library {
    handle: NonNull<c_void>,
    path: PathBuf,
    package: &'static str,
}

// SAFETY: the handle is only passed to the dynamic loader, which is thread-safe.
unsafe impl Send for Library {}
// SAFETY: shared use only reads the fields and calls the thread-safe dynamic loader.
unsafe impl Sync for Library {}

impl Library {
    /// Loads `wanted` from under `prefix`, or by the dynamic loader's search when there is none.
    /// Signal handlers stay as they were: see [`keeping_signals`].
    ///
    /// A prefix that does not work is a [`Usage`](weft_core::ErrorKind::Usage) error, and never
    /// falls back to the search. Any other failure is a `System` error.
    ///
    /// # Safety
    /// Loading a library runs its code.
    pub unsafe fn open(wanted: &Wanted, prefix: Option<&Path>) -> Result<Self> {
        let directory = prefix.map(|prefix| wanted.directory(prefix)).transpose()?;
        let file = directory.as_deref().unwrap_or(Path::new("")).join(wanted.soname);
        let loaded = keeping_signals(|| {
            if let Some(directory) = &directory {
                for companion in wanted.companions {
                    // SAFETY: the caller trusts the package. If this fails, so does the next load.
                    let _ = unsafe { load(&directory.join(companion), libc::RTLD_LAZY) };
                }
            }
            // SAFETY: the caller trusts the library.
            unsafe { load(&file, libc::RTLD_NOW) }
        });
        match loaded {
            Ok(handle) => {
                Ok(Self { handle, path: path_of(handle).unwrap_or(file), package: wanted.package })
            }
            Err(reason) if prefix.is_some() => {
                Err(error!(Usage, "{}", wanted.explain(&file, &reason)))
            }
            Err(reason) => Err(wanted.explain(&file, &reason)),
        }
    }

    /// The file that was loaded.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A function that only some releases have.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to that function.
    pub unsafe fn optional<'a, F: Copy>(&self, symbol: impl Into<Symbol<'a>>) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let (handle, Symbol { name, version }) = (self.handle.as_ptr(), symbol.into());
        // SAFETY: the handle is open, the names are terminated, and the caller vouches for `F`.
        unsafe {
            let address = match version {
                Some(version) => libc::dlvsym(handle, name.as_ptr(), version.as_ptr()),
                None => libc::dlsym(handle, name.as_ptr()),
            };
            (!address.is_null()).then(|| mem::transmute_copy(&address))
        }
    }

    /// A function without which the library is of no use.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to that function.
    pub unsafe fn required<'a, F: Copy>(&self, symbol: impl Into<Symbol<'a>>) -> Result<F> {
        let (symbol, path, package) = (symbol.into(), self.path.display(), self.package);
        // SAFETY: the caller vouches for `F`.
        unsafe { self.optional(symbol) }.ok_or_else(|| {
            error!(System, "{path} is too old: it lacks {symbol}; upgrade {package}")
        })
    }
}

/// # Safety
/// Loading a library runs its code.
unsafe fn load(file: &Path, binding: c_int) -> Result<NonNull<c_void>, String> {
    let file = CString::new(file.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
    // SAFETY: the name is terminated, and after a failure `dlerror` gives this thread's message.
    unsafe {
        let handle = libc::dlopen(file.as_ptr(), binding | libc::RTLD_LOCAL | libc::RTLD_NODELETE);
        NonNull::new(handle).ok_or_else(|| match libc::dlerror() {
            message if message.is_null() => "no reason given".into(),
            message => CStr::from_ptr(message).to_string_lossy().into_owned(),
        })
    }
}

fn path_of(handle: NonNull<c_void>) -> Option<PathBuf> {
    /// The start of glibc's `struct link_map`.
    #[repr(C)]
    struct LinkMap {
        base: usize,
        name: *const c_char,
    }
    let mut map: *const LinkMap = ptr::null();
    // SAFETY: the handle is open. The request stores a pointer to the loader's record of the
    // library, whose name is terminated and lives as long as the library does.
    let name = unsafe {
        libc::dlinfo(handle.as_ptr(), libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
        CStr::from_ptr(map.as_ref()?.name)
    };
    Some(Path::new(OsStr::from_bytes(name.to_bytes())).components().collect())
}
