//! What the benchmarks run over: sizes, times and data.

mod data;

#[cfg(test)]
pub use data::ratio_by_planes;
pub use data::{Data, hash};

use crate::exit::{Failure, Result};
use weft_core::settings::{Bytes, Value};

/// The largest message that NCCL issues.
pub const MAX_BYTES: usize = 1 << 30;

/// This host's memory in bytes, or the most there could be if it will not say.
pub fn host_memory() -> usize {
    // SAFETY: `sysconf` only reads.
    let bytes = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) * libc::sysconf(libc::_SC_PAGESIZE) };
    usize::try_from(bytes).unwrap_or(usize::MAX)
}

/// Parses an argument as the settings of that type are parsed.
pub fn value<T: Value>(text: &str) -> Result<T, String> {
    T::parse(text.trim()).ok_or_else(|| format!("expected {}", T::expected()))
}

fn bytes<const MAX: usize>(text: &str) -> Result<usize, String> {
    value::<Bytes<0, MAX>>(text).map(|bytes| bytes.0)
}

pub fn count<const MIN: usize, const MAX: usize>(text: &str) -> Result<usize, String> {
    value::<weft_core::settings::Count<MIN, MAX>>(text).map(|count| count.0)
}

/// A sweep over sizes up to `MAX`, with the flags of nccl-tests.
#[derive(clap::Args)]
pub struct Sweep<const MAX: usize> {
    /// The smallest size, such as 8 or 64K [default: 8]
    #[arg(short = 'b', long, alias = "minbytes", value_name = "SIZE", value_parser = bytes::<MAX>)]
    min_bytes: Option<usize>,
    /// The largest size [default: 8M]
    #[arg(short = 'e', long, alias = "maxbytes", value_name = "SIZE", value_parser = bytes::<MAX>)]
    max_bytes: Option<usize>,
    /// Each size is this many times the last
    #[arg(short = 'f', long, alias = "stepfactor", value_name = "N", default_value = "4")]
    #[arg(value_parser = count::<2, MAX_BYTES>)]
    factor: usize,
}

impl<const MAX: usize> Sweep<MAX> {
    /// There is at least one.
    pub fn sizes(&self) -> Result<Vec<usize>> {
        let first = self.min_bytes.unwrap_or(self.max_bytes.unwrap_or(8).min(8));
        let last = self.max_bytes.unwrap_or(first.max(8 << 20));
        if first > last {
            return Err(Failure::usage(format!("-b {first} is above -e {last}; swap them")));
        }
        let next = |size: &usize| Some(size.saturating_mul(self.factor).max(1));
        Ok(std::iter::successors(Some(first), next).take_while(|&size| size <= last).collect())
    }
}
