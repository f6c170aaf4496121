//! RCCL's ways, on a NIC that reaches GPU memory. `tests/abi` has the rest.

use super::{SIMPLE, pretend, take_log, with_stand_ins};
use crate::driver::{self, NEWEST, lines_with, output};
use crate::{LIBFABRIC, open};
use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;
use weft_core::{DmaBuf, Memory, MemoryKind};
use weft_testing::hosts::Host;
use weft_testing::traffic::{Place, connect};
use weft_testing::{assert_says, shipped};

#[test]
fn rccl_is_not_offered_the_memory_that_cuda_was_tried_with() {
    with_stand_ins(&[LIBFABRIC], || {
        pretend("efa hmem p2p write-lines");
        for (file, expected) in [
            ("lib/libnccl-net-weft.so", "sees: GPUDirect tuner"),
            ("lib/librccl-net-weft.so", "sees:"),
        ] {
            let mut job = Command::new(driver::executable(NEWEST));
            let log = output(job.arg(shipped(file)).arg("settings"));
            assert_eq!(lines_with(&log, "sees:"), [expected], "{file}");
        }
    });
}

#[test]
fn a_dma_buf_that_the_device_did_not_claim_is_registered_by_its_address() {
    with_stand_ins(&[LIBFABRIC, SIMPLE], || {
        pretend("efa hmem p2p");
        let transport = open(&[]).0.unwrap();
        assert!(!transport.devices()[0].dmabuf);
        let place = Place(&Host::current(), &*transport, 0);
        let (sender, _receiver) = connect(place, place).unwrap();
        let (file, address) = (File::open("/dev/null").unwrap(), vec![0; 4096].leak().as_mut_ptr());
        let dmabuf = Some(DmaBuf { fd: file.as_fd(), offset: 4096 });
        // SAFETY: the memory is never freed.
        unsafe { sender.register(Memory { address, len: 4096, kind: MemoryKind::Cuda, dmabuf }) }
            .unwrap();
        assert_says(&take_log(), &[&format!("gpu 3 at {address:p} len 4096")]);
    });
}
