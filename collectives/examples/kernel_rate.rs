//! Compares the reduction kernels with the driver's device-to-device copy, at 128 MiB a buffer.
//! A copy moves two bytes for each byte of a buffer, and a sum three.

#![allow(clippy::print_stdout)]

use weft_collectives::{DataType, Gpu};
use weft_core::Result;

const BYTES: usize = 128 << 20;

fn main() -> Result<()> {
    let gpu = Gpu::new(0)?;
    let rate = |sum_of: Option<DataType>| {
        let moved = BYTES * if sum_of.is_some() { 3 } else { 2 };
        gpu.time(sum_of, BYTES, 400).map(|time| moved as f64 / time.as_secs_f64() / 1e9)
    };
    for datatype in [DataType::F32, DataType::Bf16] {
        let (copy, sum) = (rate(None)?, rate(Some(datatype))?);
        println!(
            "{:>4} sum {sum:.0} GB/s, copy {copy:.0} GB/s, ratio {:.3}",
            datatype.name(),
            sum / copy
        );
    }
    Ok(())
}
