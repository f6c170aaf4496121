//! libfabric's verbs provider must not rewrite the C library, which crashes a thread that is in it.

use crate::{VERBS_RXM, configure, open, succeed};
use weft_testing::hosts::{rerun, role};
use weft_testing::traffic::Traffic;

/// The first instructions of the functions that a memory monitor hooks.
fn hooked_code() -> [[u8; 16]; 3] {
    let functions = [libc::munmap as *const (), libc::madvise as *const (), libc::brk as *const ()];
    // SAFETY: code is readable, and each of these functions is longer than that.
    functions.map(|function| unsafe { function.cast::<[u8; 16]>().read_volatile() })
}

#[test]
fn verbs_leaves_the_c_library_alone_on_soft_roce() {
    if role().is_none() {
        let guest = weft_testing::root().join("tests/rigs/rxe-guest");
        let mut test = rerun(&[guest.to_str().unwrap()], "guest");
        test.env("RXE_GUEST_ENV", "TEST_.*").env("RXE_GUEST_DEVICES", "1");
        return assert!(succeed(configure(&mut test, VERBS_RXM)).contains("1 passed"));
    }
    let before = hooked_code();
    let [from, to] = [(); 2].map(|()| open(&[]).0.unwrap());
    let mut traffic = Traffic::local(&*from, &*to, &[8, 64 << 10]);
    traffic.deliver(4).unwrap();
    assert_eq!(hooked_code(), before);
}
