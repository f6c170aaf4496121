//! The rule on CUDA pointers, and the arguments with which GPU memory is registered. Stand-ins
//! play the hardware's part on top of the system's libraries; their headers say how.

use crate::choosing::{assert_says, refusal};
use crate::stream::{End, Stream, connect, deliver};
use crate::{LIBFABRIC, UCX, alone, open};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};
use weft_core::transport::{Buffer, Transport};
use weft_core::{DmaBuf, Memory, MemoryKind};
use weft_testing::hosts::role;
use weft_testing::traffic::finish;

const SIMPLE: (&str, &str) = ("NCCL_PROTO", "Simple");
const NAMES_SIMPLE: &str = "set NCCL_PROTO=Simple on every rank to turn GPUDirect on";

fn folder() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-ins")
}

fn build() {
    let (source, out) = (weft_testing::root().join("tests/fabrics/stand-ins"), folder());
    for (name, file, options) in [
        ("cuda.c", "cuda/libcuda.so.1", &[][..]),
        ("fabric.c", "lib/libfabric.so.1", &["-Wl,--version-script=fabric.map"]),
        ("ucp.c", "lib/libucp.so.0", &["-Wl,--no-as-needed", "-lucp", "-luct"]),
    ] {
        fs::create_dir_all(out.join(file).parent().unwrap()).unwrap();
        weft_testing::build_library(&source.join(name), &out.join(file), options);
    }
}

/// Runs `test` alone, with the stand-ins in place of all three libraries.
fn with_stand_ins(transport: &[(&str, &str)], test: impl FnOnce()) {
    static BUILT: OnceLock<()> = OnceLock::new();
    if role().is_none() {
        BUILT.get_or_init(build);
    }
    let (prefix, driver) = (folder(), folder().join("cuda"));
    let (prefix, driver) = (prefix.to_str().unwrap(), driver.to_str().unwrap());
    let paths = [
        ("WEFT_LIBFABRIC_PREFIX", prefix),
        ("WEFT_UCX_PREFIX", prefix),
        ("LD_LIBRARY_PATH", driver),
    ];
    alone(&[transport, &paths].concat(), test);
}

fn log_path() -> PathBuf {
    folder().join(format!("{}.log", std::process::id()))
}

/// Tells the stand-ins what to be.
fn pretend(traits: &str) {
    // SAFETY: the test is alone in its process, and has no transport open.
    unsafe {
        env::set_var("STAND_IN", traits);
        env::set_var("STAND_IN_LOG", log_path());
    }
    take_log();
}

/// The calls that the stand-ins have seen since the last look.
fn take_log() -> String {
    let log = fs::read_to_string(log_path()).unwrap_or_default();
    let _ = fs::remove_file(log_path());
    log
}

/// Checks whether device 0 takes CUDA pointers and dma-bufs, and that the report has `phrase`.
#[track_caller]
fn assert_claims(traits: &str, settings: &[(&str, &str)], claims: (bool, bool), phrase: &str) {
    pretend(traits);
    let (transport, report) = open(settings);
    let device = &transport.unwrap().devices()[0];
    assert_eq!((device.cuda, device.dmabuf), claims, "{traits}: {report}");
    assert_says(&report, phrase);
    take_log();
}

/// Sends between buffers that pose as GPU memory, and flushes one.
fn move_and_flush(transport: &dyn Transport) -> [Stream; 2] {
    let ends = connect(transport, transport, 0);
    let mut streams = ends.map(|end| Stream::over(end, &[8, 100_000], MemoryKind::Cuda));
    deliver(&mut streams, 8).unwrap();
    let (address, region) = (streams[1].memory().as_mut_ptr(), Some(streams[1].region));
    let End::Receiver(receiver) = &streams[1].end else { unreachable!() };
    // SAFETY: the buffer is registered, and is never freed.
    let flush = unsafe { receiver.flush(&[Buffer { address, len: 8, tag: 0, region }]) };
    finish(&**receiver, flush.unwrap().unwrap()).unwrap();
    streams
}

#[test]
fn old_libraries_are_named_with_what_is_needed() {
    with_stand_ins(&[], || {
        pretend("old");
        assert_says(&refusal(&[LIBFABRIC]), "libfabric.so.1 is libfabric 1.11, and 1.15 or later");
        assert_says(&refusal(&UCX[..1]), "libucp.so.0 is UCX 1.12.1, and 1.13 or later");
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
        assert_claims(&efa(""), &[("NCCL_PROTO", "LL128")], none, "lines may arrive torn");
        assert_claims(&efa(""), &[SIMPLE], (true, false), "under Simple alone");
        assert_claims(&efa("needs-cuda"), &[SIMPLE], none, "would copy with CUDA");
        assert_claims("hmem", &[SIMPLE], none, "would copy with CUDA");
        assert_claims("cxi hmem", &[SIMPLE], none, "would copy with CUDA");
        assert_claims("cxi hmem p2p", &[SIMPLE], (true, false), "FI_MR_ENDPOINT");
        assert_claims(&efa("write-lines no-flush"), &[], none, "GPU 2 cannot flush");
    });
}

#[test]
fn libfabric_is_told_which_gpu_and_which_dma_buf() {
    with_stand_ins(&[LIBFABRIC, SIMPLE], || {
        pretend("cxi hmem p2p dmabuf");
        let transport = open(&[]).0.unwrap();
        take_log();
        let mut streams = move_and_flush(&*transport);
        let (start, log) = (streams[0].memory().as_mut_ptr(), take_log());
        assert_says(&log, "setopt p2p required\nsetopt cuda-api 0\n");
        assert_says(&log, &format!("gpu 3 at {start:p} len 400000 remote-write\nbound\nenabled\n"));
        assert_says(&log, "flushed");

        let file = fs::File::open(env::current_exe().unwrap()).unwrap();
        let inode = std::os::unix::fs::MetadataExt::ino(&file.metadata().unwrap());
        let (address, dmabuf) =
            (start.wrapping_add(8192), Some(DmaBuf { fd: file.as_fd(), offset: 8192 }));
        let memory = Memory { address, len: 4096, kind: MemoryKind::Cuda, dmabuf };
        // SAFETY: the memory is never freed.
        unsafe { streams[0].end.connection().register(memory) }.unwrap();
        let expected =
            format!("gpu 3 dma-buf {inode} base {start:p} offset 8192 len 4096 remote-write");
        assert_says(&take_log(), &expected);
    });
}

/// Delivers `count` checked messages through a provider with `traits`, and returns what it saw.
fn log_of_delivery(traits: &str, sizes: &'static [usize], count: usize) -> String {
    pretend(traits);
    let transport = open(&[]).0.unwrap();
    let ends = connect(&*transport, &*transport, 0);
    deliver(&mut ends.map(|end| Stream::new(end, sizes)), count).unwrap();
    take_log()
}

#[test]
fn messages_that_a_provider_reorders_arrive_in_order() {
    with_stand_ins(&[LIBFABRIC], || {
        assert_says(&log_of_delivery("efa reorders", &[8, 1, 3000, 0, 70_000], 200), "reordered");
    });
}

#[test]
fn a_put_that_a_provider_loses_in_silence_is_sent_again() {
    with_stand_ins(&[LIBFABRIC, ("WEFT_LIBFABRIC_PATIENCE", "1s")], || {
        assert_says(&log_of_delivery("efa loses", &[70_000], 20), "lost");
    });
}

/// A receive that stayed posted would take a later message into its old buffer.
#[test]
fn a_cancellation_that_finds_no_room_is_repeated() {
    with_stand_ins(&[LIBFABRIC], || {
        assert_says(&log_of_delivery("efa busy", &[8, 70_000, 70_001], 900), "refused");
    });
}

#[test]
fn ucx_claims_gpu_memory_only_under_the_rule() {
    with_stand_ins(UCX, || {
        let (none, cuda, opt_in) = ((false, false), (true, false), ("WEFT_UCX_CUDA_COPY", "on"));
        let names_opt_in = "set WEFT_UCX_CUDA_COPY=on and NCCL_PROTO=Simple";
        assert_claims("", &[SIMPLE, opt_in], none, "no CUDA support");
        assert_claims("cuda", &[SIMPLE], none, names_opt_in);
        assert_claims("cuda", &[opt_in], none, NAMES_SIMPLE);
        assert_claims("cuda", &[SIMPLE, opt_in], cuda, "can deadlock");
        assert_claims("cuda", &[SIMPLE, opt_in], cuda, "unset WEFT_UCX_CUDA_COPY if the job hangs");
        assert_claims("cuda rdma", &[SIMPLE], none, names_opt_in);
        assert_claims("cuda rdma peer-memory", &[], none, NAMES_SIMPLE);
        assert_claims("cuda rdma peer-memory", &[SIMPLE], cuda, "the NIC writes it");
        let eager = ("UCX_RNDV_THRESH", "8k");
        assert_claims("cuda rdma peer-memory", &[SIMPLE, eager], none, names_opt_in);
    });
}

#[test]
fn ucx_is_told_of_gpu_memory_and_kept_from_copying_it() {
    with_stand_ins(&[UCX, &[SIMPLE]].concat(), || {
        pretend("cuda rdma peer-memory");
        let transport = open(&[]).0.unwrap();
        let mut streams = move_and_flush(&*transport);
        let (start, log) = (streams[0].memory().as_mut_ptr(), take_log());
        assert_says(&log, "NET_DEVICES=mlx5_0:1\nRNDV_THRESH=0\nRNDV_SCHEME=get_zcopy\n");
        assert_says(&log, &format!("mapped gpu at {start:p} len 400000"));
        for phrase in ["gpu send of 8, mapped", "gpu receive of 100000, mapped", "flushed"] {
            assert_says(&log, phrase);
        }
    });
}
