//! The handle that NCCL passes to `connect`.
#![no_main]

libfuzzer_sys::fuzz_target!(|handle: (bool, &[u8])| weft_fuzz::Play::connect_to(
    handle.0, handle.1
));
