//! The rule on CUDA pointers, and the arguments with which GPU memory is registered.

use super::{SIMPLE, pretend, take_log, with_stand_ins};
use crate::choosing::refusal;
use crate::{LIBFABRIC, UCX, open};
use std::os::fd::{AsFd, AsRawFd};
use std::{env, fs, io, ptr};
use weft_core::transport::Transport;
use weft_core::{DmaBuf, Memory, MemoryKind};
use weft_testing::assert_says;
use weft_testing::hosts::Host;
use weft_testing::traffic::{Place, Traffic, finish};

const NAMES_SIMPLE: &str = "set NCCL_PROTO=Simple on every rank to turn GPUDirect on";

/// Checks whether device 0 takes CUDA pointers and dma-bufs, and that the report has `phrase`.
#[track_caller]
fn assert_claims(traits: &str, settings: &[(&str, &str)], claims: (bool, bool), phrase: &str) {
    pretend(traits);
    let (transport, report) = open(settings);
    let device = &transport.unwrap().devices()[0];
    assert_eq!((device.cuda, device.dmabuf), claims, "{traits}: {report}");
    assert_says(&report, &[phrase]);
    take_log();
}

/// Sends between buffers that pose as GPU memory, and flushes one.
pub fn move_and_flush(transport: &dyn Transport) -> Traffic {
    let place = Place(&Host::current(), transport, 0);
    let mut traffic = Traffic::over(place, place, &[8, 100_000], MemoryKind::Cuda).unwrap();
    traffic.deliver(8).unwrap();
    // SAFETY: the buffer is registered, and is never freed.
    let flush = unsafe { traffic.receiver.flush(&[traffic.sink.arena.buffer(0, 8, 0)]) };
    finish(&*traffic.receiver, flush.unwrap().unwrap()).unwrap();
    traffic
}

#[test]
fn old_libraries_are_named_with_what_is_needed() {
    with_stand_ins(&[], || {
        pretend("old");
        assert_says(
            &refusal(&[LIBFABRIC]),
            &["libfabric.so.1 is libfabric 1.11, and 1.15 or later"],
        );
        assert_says(&refusal(&UCX[..1]), &["libucp.so.0 is UCX 1.12.1, and 1.13 or later"]);
    });
}

#[test]
fn libfabric_claims_gpu_memory_only_under_the_rule() {
    with_stand_ins(&[LIBFABRIC], || {
        let (none, tagged) = ((false, false), ("WEFT_LIBFABRIC_TRANSFER", "tagged"));
        let efa = |more| format!("efa hmem p2p {more}");
        assert_claims("efa", &[SIMPLE], none, "lacks FI_HMEM");
        assert_claims(&efa("write-lines"), &[], (true, false), "whole 128-byte lines");
        assert_claims(&efa("write-lines dmabuf"), &[], (true, true), "CUDA pointers, dma-buf");
        assert_claims(&efa("write-lines dmabuf no-pointers"), &[], (false, true), "dma-buf");
        assert_claims(&efa("write-lines no-pointers"), &[], none, "only: fi_mr_regattr");
        assert_claims(&efa("write-lines"), &[tagged], none, NAMES_SIMPLE);
        assert_claims(&efa(""), &[], none, NAMES_SIMPLE);
        assert_claims(&efa(""), &[("NCCL_PROTO", "^LL128")], none, NAMES_SIMPLE);
        assert_claims(&efa(""), &[("NCCL_PROTO", "LL128")], none, NAMES_SIMPLE);
        assert_claims(&efa(""), &[SIMPLE], (true, false), "under Simple alone");
        assert_claims(&efa("needs-cuda"), &[SIMPLE], none, "would copy with CUDA");
        assert_claims("hmem", &[SIMPLE], none, "would copy with CUDA");
        assert_claims("cxi hmem", &[SIMPLE, tagged], none, "would copy with CUDA");
        assert_claims("cxi hmem", &[SIMPLE], (true, false), "rma transfers");
        assert_claims("cxi hmem p2p", &[SIMPLE], (true, false), "FI_MR_ENDPOINT");
        assert_claims(&efa("write-lines no-flush"), &[], (true, false), "GPU memory is on");
        assert_claims(&efa("no-rdma-write no-rdma-read"), &[SIMPLE], none, "no RDMA read");
        let rma = ("WEFT_LIBFABRIC_TRANSFER", "rma");
        assert_claims(&efa("no-rdma-write"), &[SIMPLE, rma], none, "only emulates RMA writes");
    });
}

#[test]
fn libfabric_is_told_which_gpu_and_which_dma_buf() {
    with_stand_ins(&[LIBFABRIC, SIMPLE], || {
        pretend("efa hmem p2p dmabuf");
        let transport = open(&[]).0.unwrap();
        take_log();
        let traffic = move_and_flush(&*transport);
        let (Memory { address: start, len, .. }, log) =
            (traffic.source.arena.pages.memory(), take_log());
        assert_says(&log, &["setopt p2p required\nsetopt cuda-api 0\n"]);
        assert_says(&log, &[&format!("gpu 3 at {start:p} len {len} remote-write\n")]);

        let file = fs::File::open(env::current_exe().unwrap()).unwrap();
        let inode = std::os::unix::fs::MetadataExt::ino(&file.metadata().unwrap());
        let (address, dmabuf) =
            (start.wrapping_add(8192), Some(DmaBuf { fd: file.as_fd(), offset: 8192 }));
        let memory = Memory { address, len: 4096, kind: MemoryKind::Cuda, dmabuf };
        // SAFETY: the memory is never freed.
        unsafe { traffic.sender.register(memory) }.unwrap();
        let expected =
            format!("gpu 3 dma-buf {inode} base {start:p} offset 8192 len 4096 remote-write");
        assert_says(&take_log(), &[&expected]);
    });
}

/// Delivers `count` checked messages through a provider with `traits`, and returns what it saw.
fn log_of_delivery(traits: &str, sizes: &[usize], count: usize) -> String {
    pretend(traits);
    let transport = open(&[]).0.unwrap();
    Traffic::local(&*transport, &*transport, sizes).deliver(count).unwrap();
    take_log()
}

#[test]
fn messages_that_a_provider_reorders_arrive_in_order() {
    with_stand_ins(&[LIBFABRIC], || {
        assert_says(
            &log_of_delivery("efa reorders", &[8, 1, 3000, 0, 70_000], 200),
            &["reordered"],
        );
    });
}

#[test]
fn a_put_that_a_provider_loses_in_silence_is_sent_again() {
    with_stand_ins(&[LIBFABRIC, ("WEFT_LIBFABRIC_PATIENCE", "1s")], || {
        assert_says(&log_of_delivery("efa loses", &[70_000], 20), &["lost"]);
    });
}

/// A receive that stayed posted would take a later message into its old buffer.
#[test]
fn a_cancellation_that_finds_no_room_is_repeated() {
    with_stand_ins(&[LIBFABRIC], || {
        assert_says(&log_of_delivery("efa busy", &[8, 70_000, 70_001], 900), &["refused"]);
    });
}

#[test]
fn ucx_claims_gpu_memory_only_under_the_rule() {
    with_stand_ins(UCX, || {
        let (none, cuda, copies) = ((false, false), (true, false), "would copy with CUDA");
        assert_claims("", &[SIMPLE], none, "no CUDA support");
        assert_claims("cuda", &[SIMPLE], none, copies);
        assert_claims("cuda rdma", &[SIMPLE], none, copies);
        assert_claims("cuda rdma peer-memory", &[], none, NAMES_SIMPLE);
        assert_claims("cuda rdma peer-memory", &[SIMPLE], cuda, "the NIC writes it");
        assert_claims("cuda rdma dmabuf", &[SIMPLE], none, copies);
        assert_claims("cuda rdma dmabuf exports", &[SIMPLE], cuda, "the NIC writes it");
        let eager = ("UCX_RNDV_THRESH", "8k");
        assert_claims("cuda rdma peer-memory", &[SIMPLE, eager], none, copies);
    });
}

/// What `action` writes to standard output, also through C's buffers.
fn stdout_of(action: impl FnOnce()) -> String {
    let redirect = |to: &dyn AsRawFd| {
        // SAFETY: null names every stream, both descriptors are open, and the test is alone in its
        // process.
        unsafe {
            libc::fflush(ptr::null_mut());
            assert!(libc::dup2(to.as_raw_fd(), libc::STDOUT_FILENO) >= 0);
        }
    };
    let original = io::stdout().as_fd().try_clone_to_owned().unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    redirect(&file);
    action();
    redirect(&original);
    fs::read_to_string(file).unwrap()
}

#[test]
fn ucx_prints_nothing_when_its_trial_of_a_dma_buf_fails() {
    with_stand_ins(UCX, || {
        pretend("cuda rdma dmabuf exports refuses-gpu");
        let mut opened = None;
        assert_eq!(stdout_of(|| opened = Some(open(&[SIMPLE]).0)), "");
        assert!(!opened.unwrap().unwrap().devices()[0].cuda);
    });
}

#[test]
fn ucx_is_told_of_gpu_memory_and_kept_from_copying_it() {
    with_stand_ins(&[UCX, &[SIMPLE]].concat(), || {
        pretend("cuda rdma peer-memory");
        let transport = open(&[]).0.unwrap();
        let traffic = move_and_flush(&*transport);
        let (Memory { address: start, len, .. }, log) =
            (traffic.source.arena.pages.memory(), take_log());
        assert_says(&log, &["NET_DEVICES=mlx5_0:1\nRNDV_THRESH=0\nRNDV_SCHEME=get_zcopy\n"]);
        assert_says(&log, &[&format!("mapped gpu at {start:p} len {len}")]);
        for phrase in ["gpu send of 8, mapped", "gpu receive of 100000, mapped"] {
            assert_says(&log, &[phrase]);
        }
    });
}
