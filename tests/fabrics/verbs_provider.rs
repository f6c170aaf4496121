//! Two ways in which libfabric's `verbs;ofi_rxm` crashes its process, on emulated Soft-RoCE.

use crate::choosing::refusal;
use crate::{VERBS_RXM, configure, open, succeed};
use weft_testing::assert_says;
use weft_testing::hosts::{rerun, role};
use weft_testing::traffic::Traffic;

/// Runs the calling test in the guest, with freed memory overwritten so that a use of it crashes.
fn in_guest(test: impl FnOnce()) {
    if role().is_some() {
        return test();
    }
    let guest = weft_testing::root().join("tests/rigs/rxe-guest");
    let poison = ["MALLOC_PERTURB_=165", "GLIBC_TUNABLES=glibc.malloc.tcache_count=0"];
    let mut command = rerun(&[guest.to_str().unwrap(), "env", poison[0], poison[1]], "guest");
    command.env("RXE_GUEST_ENV", "TEST_.*").env("RXE_GUEST_DEVICES", "1");
    assert!(succeed(configure(&mut command, VERBS_RXM)).contains("1 passed"));
}

/// The first instructions of the functions that a memory monitor hooks.
fn hooked_code() -> [[u8; 16]; 3] {
    let functions = [libc::munmap as *const (), libc::madvise as *const (), libc::brk as *const ()];
    // SAFETY: code is readable, and each of these functions is longer than that.
    functions.map(|function| unsafe { function.cast::<[u8; 16]>().read_volatile() })
}

#[test]
fn the_c_library_is_not_rewritten_on_soft_roce() {
    in_guest(|| {
        let before = hooked_code();
        let transport = open(&[]).0.unwrap();
        let mut traffic = Traffic::local(&*transport, &*transport, &[8, 64 << 10]);
        traffic.deliver(4).unwrap();
        assert_eq!(hooked_code(), before);
    });
}

#[test]
fn an_endpoint_closes_with_messages_unread_on_soft_roce() {
    in_guest(|| {
        for round in 0..4 {
            let mut ends = [(); 2].map(|()| open(&[]).0.unwrap());
            let mut traffic = Traffic::local(&*ends[0], &*ends[1], &[8, 64 << 10]);
            traffic.deliver(4).unwrap();
            // Each end's last word arrives when the other has stopped reading.
            drop(traffic);
            ends.rotate_left(round % 2);
        }
        let refusal = refusal(&[("FI_OFI_RXM_USE_SRX", "No")]);
        assert_says(&refusal, &["FI_OFI_RXM_USE_SRX off", "crashes", "unset it"]);
    });
}
