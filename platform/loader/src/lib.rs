//! Opens a vendor's library at run time.
//!
//! NCCL loads a plugin with `RTLD_NOW`, so linking to a library would make every transport
//! unloadable on a host that lacks it.
//!
//! ```
//! use weft_loader::{Library, Wanted};
//!
//! const LIBM: Wanted = Wanted::new("libm.so.6", "the C library");
//! // SAFETY: the library is harmless to load, and `cos` has this type.
//! let cos: extern "C" fn(f64) -> f64 = unsafe { Library::open(&LIBM, None)?.required(c"cos")? };
//! assert_eq!(cos(0.0), 1.0);
//! # Ok::<(), weft_core::Error>(())
//! ```

mod library;
mod signals;

pub use library::{Library, Symbol, Wanted};
pub use signals::keeping_signals;
