//! What rank 0 of a collective job hears from its callers, and the labels of calls.
#![no_main]

libfuzzer_sys::fuzz_target!(|writes: Vec<(u8, bool, &[u8])>| {
    weft_collectives::fuzzing::rendezvous(&writes);
});
