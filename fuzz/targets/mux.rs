//! The addresses, cards and frames that libfabric and UCX share.
#![no_main]

libfuzzer_sys::fuzz_target!(|messages: Vec<&[u8]>| weft_mux::fuzzing::messages(&messages));
