//! The Data Direct function of a ConnectX-8, through the stand-in libmlx5.

use crate::described::device_names;
use crate::stand_in::{Host, Run};
use crate::{assert_says, output_of};

const FUNCTION: &str = "/devices/pci0009:00/0009:00:00.0/0009:03:00.0";
const DMABUF: (&str, &str) = ("STAND_IN_GPU", "dmabuf");

/// Only the first of its two cards has the function.
fn without_libmlx5() -> Host {
    let host = Host::with_one_card().infiniband("mlx5_1", 1).gpu();
    host.file("mlx5_0/data_direct", FUNCTION).file("mlx5_1/sys_image_guid", "1")
}

fn host() -> Host {
    without_libmlx5().library("mlx5")
}

#[test]
fn the_function_is_reported_registered_with_and_flushed() {
    let devices = host().run("devices", &[DMABUF]);
    assert_eq!(device_names(&devices), "mlx5_0_dma mlx5_1");
    let direct = format!("pci=/sys{FUNCTION}\n  mlx5_0_dma: rail=-1 plane=-1 flush=1");
    assert_says(&devices, &[&direct, "mlx5_1: rail=-1 plane=-1 flush=0"]);

    // Each end registers one dma-buf.
    let moved = host().run("gpudirect", &[("STAND_IN_GPU", "dmabuf peermem")]);
    assert_says(
        &moved,
        &["mlx5_0_dma through dma-buf: verified", "mlx5_1 through dma-buf: verified"],
    );
    assert_eq!(moved.matches("data direct mlx5_0 ").count(), 2, "{moved}");
    assert!(!moved.contains("data direct mlx5_1"));
}

#[test]
fn a_card_keeps_its_own_function_where_the_other_cannot_be_used() {
    let no_dmabuf = [("STAND_IN_GPU", "peermem")];
    for (output, reason) in [
        (host().run("devices", &[DMABUF, ("NCCL_IB_DATA_DIRECT", "0")]), "device mlx5_0 "),
        (without_libmlx5().run("devices", &[DMABUF]), "device mlx5_0 "),
        (host().run("devices", &no_dmabuf), "only GPU memory that comes as a dma-buf"),
    ] {
        assert_eq!(device_names(&output), "mlx5_0 mlx5_1");
        assert_says(&output, &[reason, "pci=none\n  mlx5_0: rail=-1 plane=-1 flush=0"]);
    }
}

#[test]
fn an_nccl_that_cannot_be_asked_to_flush_is_not_given_the_function() {
    for (abi, devices) in [("8", "mlx5_0 to mlx5_0"), ("9", "mlx5_0_dma to mlx5_0_dma")] {
        let mut check = host().command(weft_testing::program());
        check.args(["check", "--abi", abi, "--case", "connect", "--plugin"]);
        assert_says(&output_of(check.arg(weft_testing::library()).envs([DMABUF])), &[devices]);
    }
}

#[test]
fn both_functions_can_be_listed_at_nccl_s_indices() {
    let both = ("NCCL_IB_DATA_DIRECT", "2");
    let output = host().run("devices", &[DMABUF, both]);
    assert_eq!(device_names(&output), "mlx5_0 mlx5_0_dma mlx5_1");
    // They share a cable, and so one budget of bandwidth.
    assert_eq!(output.matches("port=1 guid=0 ").count(), 2, "{output}");
    assert_says(&output, &["mlx5_0: rail=-1 plane=-1 flush=0", "_dma: rail=-1 plane=-1 flush=1"]);
    // With no dma-buf, NCCL still counts two.
    assert_eq!(device_names(&host().run("devices", &[both])), "mlx5_0 mlx5_1-weft");
}

#[test]
fn a_gpu_that_the_function_cannot_reach_is_registered_by_its_pointer() {
    let host = host().file("mlx5_0/data_direct_refuses", "1");
    let output = host.run("from_dmabuf", &[("STAND_IN_GPU", "dmabuf peermem")]);
    assert_says(&output, &["the bytes arrived", "so it is registered by its pointer"]);
}

#[test]
fn the_driver_is_not_trusted_to_flush_for_a_lost_port() {
    assert_says(&host().run("flush_after_failover", &[DMABUF]), &["the flush ended with 0"]);
    let output = host().flush_for_a_lost_port(&[DMABUF, ("STAND_IN_HOST_FLUSH", "1")]);
    assert_says(&output, &["NCCL_IB_DATA_DIRECT=0", "the flush ended with 2"]);
}
