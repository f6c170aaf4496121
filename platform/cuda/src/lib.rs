//! The CUDA driver, found at run time.
//!
//! cudarc panics when the driver or one of its functions is missing, so everything that uses it
//! starts from [`Driver::probe`].

mod copier;
mod flush;
mod scratch;

pub use copier::{Block, Copier, Transfer};
pub use cudarc;
pub use flush::flush_writes;
pub use scratch::Scratch;

use cudarc::driver::sys::{self, CUresult};
use std::fmt;
use std::sync::OnceLock;
use weft_core::{Result, error};

/// Proof that the driver is loaded and initialised, and sees a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Driver {
    version: u32,
    gpus: usize,
}

impl Driver {
    /// The driver, or why there is none. It creates no context, and looks only once.
    pub fn probe() -> Result<Self> {
        static FOUND: OnceLock<Result<Driver>> = OnceLock::new();
        FOUND.get_or_init(Self::load).clone()
    }

    fn load() -> Result<Self> {
        // cudarc's own test searches for dozens of names. It tries this one too, so it will succeed.
        // SAFETY: loading the driver runs only its own initialisers.
        if unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) }.is_null() {
            return Err(error!(System, "there is no CUDA driver (libcuda.so.1)"));
        }
        let (mut version, mut gpus) = (0, 0);
        // SAFETY: every driver has these functions, and each stores at most one `int`.
        unsafe {
            check("cuInit", sys::cuInit(0))?;
            check("cuDriverGetVersion", sys::cuDriverGetVersion(&mut version))?;
            check("cuDeviceGetCount", sys::cuDeviceGetCount(&mut gpus))?;
        }
        match (version as u32, gpus as usize) {
            (_, 0) => Err(error!(System, "the CUDA driver sees no GPU")),
            (..11_000, _) => Err(error!(System, "the CUDA driver is older than 11.0")),
            (version, gpus) => Ok(Self { version, gpus }),
        }
    }

    /// The newest CUDA that it supports, as 1000 times the major number plus 10 times the minor.
    /// Calling a newer function through cudarc panics.
    pub fn version(self) -> u32 {
        self.version
    }

    /// The number of GPUs that this process sees.
    pub fn gpus(self) -> usize {
        self.gpus
    }
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CUDA driver {}.{}", self.version / 1000, self.version % 1000 / 10)
    }
}

/// Turns the result of the driver's function `call` into an error that names both.
pub fn check(call: &str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        // A newer driver has codes that the bindings cannot name.
        _ => match result as u32 {
            2 => Err(error!(System, "{call} failed: the GPU is out of memory")),
            34 => Err(error!(System, "{call} failed: libcuda is the toolkit's stub")),
            100 => Err(error!(System, "{call} failed: the CUDA driver sees no GPU")),
            801 => Err(error!(System, "{call} failed: this GPU or driver does not support it")),
            code => Err(error!(System, "{call} failed with CUDA error {code}")),
        },
    }
}
