//! What is peculiar to EFA and to Slingshot.

use super::{SIMPLE, pretend, take_log, with_stand_ins};
use crate::{LIBFABRIC, open};
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;
use weft_core::transport::Transport;
use weft_core::{DmaBuf, Memory, MemoryKind};
use weft_testing::assert_says;
use weft_testing::hosts::Host;
use weft_testing::traffic::{Place, Traffic, until};

fn open_as(traits: &str) -> (Box<dyn Transport>, String) {
    pretend(traits);
    let (transport, report) = open(&[]);
    (transport.unwrap(), report)
}

fn gpu_traffic(transport: &dyn Transport) -> Traffic {
    let place = Place(&Host::current(), transport, 0);
    Traffic::over(place, place, &[8, 100_000, 3_000_000], MemoryKind::Cuda).unwrap()
}

/// Registers a page of the traffic's source, with `file` posing as its dma-buf.
fn register_dmabuf(traffic: &Traffic, file: &File) {
    let dmabuf = Some(DmaBuf { fd: file.as_fd(), offset: 0 });
    let memory = Memory { len: 4096, dmabuf, ..traffic.source.arena.pages.memory() };
    // SAFETY: the memory is never freed.
    unsafe { traffic.sender.register(Memory { kind: MemoryKind::Cuda, ..memory }) }.unwrap();
}

/// Whether `check` holds in a forked child.
fn holds_in_child(check: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child takes no lock but the allocator's, which the C library resets, and leaves
    // through `_exit`.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::_exit(i32::from(!check()));
        }
        libc::waitpid(child, &mut status, 0);
        status == 0
    }
}

#[test]
fn cxi_is_never_given_a_dma_buf_which_it_would_register_as_empty() {
    with_stand_ins(&[LIBFABRIC, SIMPLE], || {
        let (transport, report) = open_as("cxi hmem p2p dmabuf");
        let device = &transport.devices()[0];
        assert_eq!((device.cuda, device.dmabuf), (true, false), "{report}");
        let traffic = gpu_traffic(&*transport);
        register_dmabuf(&traffic, &File::open("/dev/null").unwrap());
        let (start, log) = (traffic.source.arena.pages.memory().address, take_log());
        assert_says(&log, &[&format!("at {start:p} len 4096 remote-write\nbound\nenabled\n")]);
        assert!(!log.contains("empty registration"), "{log}");
    });
}

#[test]
fn cxi_that_cannot_be_kept_from_cuda_is_given_no_write_that_it_would_copy() {
    with_stand_ins(&[LIBFABRIC, SIMPLE], || {
        // Before libfabric 2.0, and from then on without GDRCopy.
        for traits in ["cxi hmem", "cxi hmem p2p needs-cuda"] {
            gpu_traffic(&*open_as(traits).0).deliver(6).unwrap();
            let log = take_log();
            assert!(log.contains("write of 8\n") && !log.contains("copied with CUDA"), "{log}");
        }
    });
}

#[test]
fn a_write_on_efa_is_received_before_its_sender_hears_of_it() {
    with_stand_ins(&[LIBFABRIC, SIMPLE], || {
        let transport = open_as("efa hmem p2p no-acks").0;
        let mut traffic = gpu_traffic(&*transport);
        let mut step = || {
            traffic.step_sender(3)?;
            traffic.step_receiver(3).map(|()| (traffic.sink.done == 3).then_some(()))
        };
        until(&mut step).unwrap();
        assert_says(&take_log(), &["signalled write of 8\n", "acknowledgement dropped"]);
    });
}

#[test]
fn efa_without_rdma_write_reaches_gpu_memory_with_tagged_messages() {
    const P4D: (&str, &str) =
        ("STAND_IN_CARDS", "efa efa_0-rdm 0000:10:1b.0 100 EFA-fe80::1 0xefa0");
    with_stand_ins(&[LIBFABRIC, SIMPLE, P4D], || {
        let (transport, report) = open_as("hmem p2p");
        assert_says(&report, &["GPU memory is on", "tagged transfers"]);
        gpu_traffic(&*transport).deliver(6).unwrap();
        assert!(!take_log().contains("write of"));
    });
}

#[test]
fn a_job_on_efa_survives_a_fork_on_an_old_kernel() {
    with_stand_ins(&[LIBFABRIC], || {
        let (transport, report) = open_as("efa old-kernel");
        let mut traffic = Traffic::local(&*transport, &*transport, &[8, 100_000]);
        assert!(holds_in_child(|| true) && !report.contains("fork"), "{report}");
        traffic.deliver(4).unwrap();
    });
}

#[test]
fn a_fork_that_cannot_be_made_safe_is_warned_of() {
    with_stand_ins(&[LIBFABRIC], || {
        let report = open_as("efa old-kernel too-late").1;
        assert_says(&report, &["a fork will abort", "another library", "FI_EFA_FORK_SAFE=1"]);
        pretend("efa old-kernel");
        assert_says(&open(&[("RDMAV_HUGEPAGES_SAFE", "1")]).1, &["RDMAV_HUGEPAGES_SAFE rules out"]);
    });
}

#[test]
fn a_forked_child_does_not_keep_the_dma_buf_that_libfabric_was_given() {
    with_stand_ins(&[LIBFABRIC, SIMPLE], || {
        let transport = open_as("efa hmem p2p dmabuf").0;
        let traffic = gpu_traffic(&*transport);
        take_log();
        register_dmabuf(&traffic, &File::open("/dev/zero").unwrap());
        let log = take_log();
        let descriptor = log.lines().find_map(|line| line.strip_prefix("descriptor ")).unwrap();
        let link = format!("/proc/self/fd/{descriptor}");
        let is_kept = || fs::read_link(&link).is_ok_and(|file| file == Path::new("/dev/zero"));
        assert!(is_kept() && holds_in_child(|| !is_kept()));
    });
}
