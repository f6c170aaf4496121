//! What rank 0 of a collective job hears from its callers, and the labels of calls.
#![no_main]

type Write<'a> = (u8, bool, &'a [u8]);

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Write<'_>>)| {
    let (has_key, writes) = input;
    weft_collectives::fuzzing::rendezvous(has_key, &writes);
});
