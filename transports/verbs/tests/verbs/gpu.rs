//! GPUDirect through the software NIC. The `gpudirect` case of `c/cases.c` checks what each
//! registration passes on, and that received data shows only after a flush.

use crate::assert_says;
use crate::stand_in::{Host, Run};

const DMABUF: &str = "through dma-buf: verified";
const PEERMEM: &str = "through nvidia-peermem: verified";

#[test]
fn each_mode_is_claimed_only_if_a_trial_registration_works() {
    let host = Host::with_one_card().gpu();
    let both = host.run("gpudirect", &[("STAND_IN_GPU", "dmabuf peermem")]);
    assert_says(&both, &[DMABUF, PEERMEM]);

    let dmabuf = host.run("gpudirect", &[("STAND_IN_GPU", "dmabuf")]);
    assert_says(&dmabuf, &[DMABUF, "nvidia-peermem: not available", "Bad address"]);

    let peermem = host.run("gpudirect", &[("STAND_IN_GPU", "peermem")]);
    assert_says(&peermem, &[PEERMEM, "dma-buf: not available", "Operation not supported"]);

    let off =
        host.run("gpudirect", &[("STAND_IN_GPU", "dmabuf peermem"), ("NCCL_DMABUF_ENABLE", "0")]);
    assert_says(&off, &[PEERMEM, "no dma-buf (NCCL_DMABUF_ENABLE=0)"]);

    let neither = host.run("devices", &[]);
    assert_says(&neither, &["WARN", "data passes through host memory", "modprobe", "memory=1 "]);
}

#[test]
fn what_a_lost_link_wrote_is_flushed_through_its_port() {
    let output =
        Host::with_one_card().gpu().run("flush_after_failover", &[("STAND_IN_GPU", "dmabuf")]);
    assert_says(&output, &["the flush ended with 0"]);
    // The other read is that of the new link.
    assert_eq!(output.matches("loopback=1").count(), 2);
}

#[test]
fn what_a_lost_port_wrote_is_flushed_by_the_driver_or_the_flush_fails() {
    let (host, gpu) = (|| Host::with_one_card().gpu(), ("STAND_IN_GPU", "dmabuf"));
    let able = host().flush_for_a_lost_port(&[gpu, ("STAND_IN_HOST_FLUSH", "1")]);
    assert_says(&able, &["the driver flushed", "the flush ended with 0"]);

    let unable = host().flush_for_a_lost_port(&[gpu]);
    assert_says(&unable, &["GPU 0 cannot flush", "NCCL_NET_GDR_LEVEL", "the flush ended with 2"]);
}

#[test]
#[ignore = "it needs a GPU"]
fn real_gpu_memory_is_registered_as_a_dma_buf_and_flushed() {
    assert_says(&Host::with_one_card().run("gpudirect", &[("STAND_IN_GPU", "dmabuf")]), &[DMABUF]);
}
