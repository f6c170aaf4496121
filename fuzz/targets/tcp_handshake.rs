//! TCP's preamble and its addresses.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| weft_tcp::fuzzing::handshake(bytes));
