//! Handshakes, records and stamps, as the receiving end takes them.
#![no_main]

use weft_fuzz::{Play, Role, Script};

libfuzzer_sys::fuzz_target!(|script: Script| Play::run(Role::Sender, &script));
