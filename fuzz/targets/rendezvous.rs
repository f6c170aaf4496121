//! What rank 0 of a collective job hears from its callers, and the labels of calls.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<(u8, bool, &[u8])>)| {
    let (has_key, writes) = input;
    weft_collectives::fuzzing::rendezvous(has_key, &writes);
});
