//! Finds and opens a plugin's file as NCCL does.

use std::ffi::{CStr, CString, OsStr, OsString, c_void};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use weft_core::{Result, error};

/// The versions of the net ABI that can be loaded, which are those that current NCCL loads.
pub const ABI_VERSIONS: RangeInclusive<u32> = 6..=12;
/// The versions looked for in order to explain a file that has none of ours.
const KNOWN_OF: RangeInclusive<u32> = 1..=32;

/// An open plugin file. It stays mapped when dropped, since its threads may outlive any user.
#[derive(Debug)]
pub struct Library {
    handle: NonNull<c_void>,
    path: PathBuf,
}

impl Library {
    /// Opens what NCCL opens for `NCCL_NET_PLUGIN=name`: `name` as written, then
    /// `libnccl-net-NAME.so`, each by the dynamic loader's search.
    ///
    /// # Safety
    /// Opening a library runs its code.
    pub unsafe fn open(name: impl AsRef<OsStr>) -> Result<Self> {
        let name = name.as_ref();
        let candidates = candidates(name)?;
        // The bare name may be that of a program or a folder, and NCCL then goes on to the next.
        let mut last_failure = None;
        for file in &candidates {
            // SAFETY: the name is terminated, and the caller trusts the library.
            let handle = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
            let file = Path::new(OsStr::from_bytes(file.to_bytes()));
            if let Some(handle) = NonNull::new(handle) {
                return Self { handle, path: file.into() }.identified();
            }
            let reason = loader_error();
            let missing =
                reason.strip_suffix(": cannot open shared object file: No such file or directory");
            match missing {
                Some(missing) if missing == file.to_string_lossy() => {}
                Some(missing) => {
                    last_failure = Some(error!(
                        System,
                        "{} needs the library {missing}, which is not found; install it, or add \
                         its directory to LD_LIBRARY_PATH",
                        file.display()
                    ));
                }
                None => last_failure = Some(unloadable(file, &reason)),
            }
        }
        Err(last_failure.unwrap_or_else(|| not_found(name, &candidates)))
    }

    /// The file that the loader chose.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The loadable ABI versions that it exports, oldest first. There is at least one.
    pub fn versions(&self) -> Vec<u32> {
        self.exported(ABI_VERSIONS)
    }

    /// Closes the file, as NCCL does after its last communicator.
    ///
    /// # Safety
    /// Nothing started from this library may be left.
    pub unsafe fn unload(self) {
        // SAFETY: the handle is open, and the caller holds nothing that points into it.
        unsafe { libc::dlclose(self.handle.as_ptr()) };
    }

    pub(crate) fn table(&self, version: u32) -> Option<NonNull<c_void>> {
        let symbol = format!("ncclNetPlugin_v{version}\0");
        // SAFETY: the handle is open and the name is terminated.
        NonNull::new(unsafe { libc::dlsym(self.handle.as_ptr(), symbol.as_ptr().cast()) })
    }

    fn exported(&self, among: RangeInclusive<u32>) -> Vec<u32> {
        among.filter(|&version| self.table(version).is_some()).collect()
    }

    /// Learns the full path from one of the tables, or explains why there is none.
    fn identified(mut self) -> Result<Self> {
        let Some(table) = ABI_VERSIONS.rev().find_map(|version| self.table(version)) else {
            let (path, others) = (self.path.display(), self.exported(KNOWN_OF));
            let (first, last) = ABI_VERSIONS.into_inner();
            return Err(match others.last() {
                None => error!(
                    Usage,
                    "{path} is not an NCCL net plugin: it exports no ncclNetPlugin_vN symbol; \
                     name a file such as libnccl-net.so"
                ),
                Some(&newest) => error!(
                    Usage,
                    "{path} exports only ABI {}, {} than v{first} to v{last}; use a build of the \
                     plugin that exports one of those",
                    list_versions(&others),
                    if newest < first { "older" } else { "newer" }
                ),
            });
        };
        // SAFETY: all zeros is a valid `Dl_info`. On success its file name is a string of the
        // loader's, which lasts while the library is open.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(table.as_ptr(), &mut found) != 0 && !found.dli_fname.is_null() {
                let file = OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes());
                self.path = std::path::absolute(file)?;
            }
        }
        Ok(self)
    }
}

pub(crate) fn list_versions(versions: &[u32]) -> String {
    versions.iter().map(|version| format!("v{version}")).collect::<Vec<_>>().join(", ")
}

fn candidates(name: &OsStr) -> Result<Vec<CString>> {
    let text = name.as_bytes();
    // To the loader, an empty name is the running program.
    if text.is_empty() {
        return Err(error!(Argument, "the plugin's name is empty; give a path or a name"));
    }
    let mut files = vec![text.to_vec()];
    if !(text.contains(&b'/') || text.starts_with(b"lib") && text.ends_with(b".so")) {
        files.push([b"libnccl-net-", text, b".so"].concat());
    }
    let terminated = |file| CString::new(file).map_err(|_| error!(Argument, "{name:?} has a NUL"));
    files.into_iter().map(terminated).collect()
}

fn loader_error() -> String {
    // SAFETY: the text, if any, is terminated and lasts until this thread's next loader call.
    unsafe {
        let text = libc::dlerror();
        if text.is_null() { String::new() } else { CStr::from_ptr(text).to_string_lossy().into() }
    }
}

fn unloadable(file: &Path, reason: &str) -> weft_core::Error {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| reason.contains(phrase));
    let file = file.display();
    if says(&["ELF", "file too short", "Is a directory", "executable"]) {
        error!(
            Usage,
            "{file} is not a shared library for this machine ({reason}); name the plugin's .so file"
        )
    } else if says(&["undefined symbol", "version `"]) {
        error!(
            System,
            "{file} was built against other libraries than this host's ({reason}); rebuild it \
             here, or put the libraries that it expects on LD_LIBRARY_PATH"
        )
    } else {
        error!(System, "cannot load {file}: {reason}")
    }
}

fn not_found(name: &OsStr, candidates: &[CString]) -> weft_core::Error {
    let shown = name.display();
    if name.as_bytes().contains(&b'/') {
        // The loader says the same of a file for another processor as of no file.
        return match Path::new(name).exists() {
            true => error!(Usage, "{shown} is built for another processor; use this host's build"),
            false => error!(Usage, "{shown} is not found; check the path"),
        };
    }
    let tried: Vec<_> = candidates.iter().map(|file| file.to_string_lossy()).collect();
    let mut here = OsString::from("./");
    here.push(name);
    let remedy = match Path::new(&here).is_file() {
        true => format!("for the file in this directory, write {}", here.display()),
        false => "give the file's path, or add its directory to LD_LIBRARY_PATH".into(),
    };
    error!(Usage, "{} is not found on the library search path; {remedy}", tried.join(" or "))
}
