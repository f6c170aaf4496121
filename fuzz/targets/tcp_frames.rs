//! The frames on a TCP socket, however the network cuts them.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| weft_tcp::fuzzing::frames(input.0, input.1));
