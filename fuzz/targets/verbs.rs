//! The addresses and offers of the verbs transport.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| weft_verbs::fuzzing::handshake(bytes));
