//! Hosts with InfiniBand or RoCE.

use crate::job::{Flushed, Job};
use crate::probe::GpuDirect;

const NO_LL128: &str = "^LL128";

#[test]
fn dgx_h100_gives_each_gpu_its_own_nic() {
    let choices = Job::on("dgx-h100").verbs("dmabuf").start();
    choices.assert_devices(
        "mlx5_0  0000:18:00.0 400 mlx5_0; spares: none
         mlx5_1  0000:29:00.0 200 mlx5_1, mlx5_2; spares: none
         mlx5_2  0000:29:00.1 200 mlx5_2, mlx5_1; spares: none
         mlx5_3  0000:40:00.0 400 mlx5_3; spares: none
         mlx5_4  0000:4f:00.0 400 mlx5_4; spares: none
         mlx5_5  0000:5e:00.0 400 mlx5_5; spares: none
         mlx5_6  0000:9a:00.0 400 mlx5_6; spares: none
         mlx5_7  0000:aa:00.0 200 mlx5_7, mlx5_8; spares: none
         mlx5_8  0000:aa:00.1 200 mlx5_8, mlx5_7; spares: none
         mlx5_9  0000:c0:00.0 400 mlx5_9; spares: none
         mlx5_10 0000:ce:00.0 400 mlx5_10; spares: none
         mlx5_11 0000:dc:00.0 400 mlx5_11; spares: none",
    );
    let guids = "18/1 29/1 29/2 40/1 4f/1 5e/1 9a/1 aa/1 aa/2 c0/1 ce/1 dc/1";
    assert_eq!(choices.guids_and_ports(), guids);
    choices.assert_gpudirect(GpuDirect::DmaBuf, Flushed::AsNcclDecides);
}

#[test]
fn dgx_h100_has_spares_without_ll128_and_takes_its_own_socket_first() {
    let job = Job::on("dgx-h100").verbs("dmabuf").with("NCCL_PROTO", NO_LL128);
    let choices = job.with("NCCL_IB_HCA", "^=mlx5_1,mlx5_2,mlx5_7,mlx5_8").start();
    let expected = "mlx5_9; spares: mlx5_6, mlx5_10, mlx5_11, mlx5_0, mlx5_3, mlx5_4, mlx5_5";
    assert_eq!(choices.rails("mlx5_9"), expected);
}

fn azure() -> Job {
    Job::on("azure-nd-a100-v4").verbs("peermem")
}

#[test]
fn azure_nd_finds_its_switches_in_the_topology_file() {
    for job in [azure().with_topology_file(), azure().with_default_topology_file()] {
        let choices = job.start();
        choices.assert_devices(
            "mlx5_ib0 0101:00:00.0 200 mlx5_ib0; spares: mlx5_ib1
             mlx5_ib1 0102:00:00.0 200 mlx5_ib1; spares: mlx5_ib0
             mlx5_ib2 0103:00:00.0 200 mlx5_ib2; spares: mlx5_ib3
             mlx5_ib3 0104:00:00.0 200 mlx5_ib3; spares: mlx5_ib2
             mlx5_ib4 0105:00:00.0 200 mlx5_ib4; spares: mlx5_ib5
             mlx5_ib5 0106:00:00.0 200 mlx5_ib5; spares: mlx5_ib4
             mlx5_ib6 0107:00:00.0 200 mlx5_ib6; spares: mlx5_ib7
             mlx5_ib7 0108:00:00.0 200 mlx5_ib7; spares: mlx5_ib6",
        );
        assert_eq!(choices.guids_and_ports(), "101/1 102/1 103/1 104/1 105/1 106/1 107/1 108/1");
        choices.assert_gpudirect(GpuDirect::Pointer, Flushed::AsNcclDecides);
    }
}

#[test]
fn azure_nd_without_its_topology_file_keeps_gpu_memory_on_one_nic() {
    let alone = "mlx5_ib0; spares: none";
    assert_eq!(azure().start().rails("mlx5_ib0"), alone);
    assert_eq!(azure().with_port_down("mlx5_ib7").start().rails("mlx5_ib0"), alone);

    // A file that is named takes the place of the default, even if it is missing.
    let choices =
        azure().with_default_topology_file().with("NCCL_TOPO_FILE", "/no/such.xml").start();
    assert_eq!(choices.rails("mlx5_ib0"), alone);
    weft_testing::assert_says(&choices.log, &["topology file /no/such.xml: No such file"]);
}

#[test]
fn azure_nd_with_fewer_nics_in_use_brings_no_far_one_near() {
    let job = || azure().with_topology_file();
    let choices = job().with_port_down("mlx5_ib1").start();
    assert_eq!(choices.rails("mlx5_ib0"), "mlx5_ib0; spares: none");
    assert_eq!(choices.rails("mlx5_ib2"), "mlx5_ib2; spares: mlx5_ib3");

    let choices = job().verbs("").with("NCCL_IB_HCA", "mlx5_ib0,mlx5_ib4,mlx5_ib5").start();
    choices.assert_gpudirect(GpuDirect::Off, Flushed::AsNcclDecides);
    assert_eq!(choices.rails("mlx5_ib4"), "mlx5_ib4; spares: mlx5_ib5, mlx5_ib0");
}

#[test]
fn gb200_keeps_gpu_memory_on_its_own_grace() {
    let job = Job::on("gb200").verbs("dmabuf");
    let choices = job.start();
    choices.assert_devices(
        "mlx5_0 0000:03:00.0 400 mlx5_0; spares: mlx5_1
         mlx5_1 0002:03:00.0 400 mlx5_1; spares: mlx5_0
         mlx5_2 0006:03:00.0 200 mlx5_2, mlx5_3; spares: none
         mlx5_3 0006:03:00.1 200 mlx5_3, mlx5_2; spares: none
         mlx5_4 0010:03:00.0 400 mlx5_4; spares: mlx5_5
         mlx5_5 0012:03:00.0 400 mlx5_5; spares: mlx5_4
         mlx5_6 0016:03:00.0 200 mlx5_6, mlx5_7; spares: none
         mlx5_7 0016:03:00.1 200 mlx5_7, mlx5_6; spares: none",
    );
    assert_eq!(choices.guids_and_ports(), "1/1 21/1 61/1 61/2 101/1 121/1 161/1 161/2");
    choices.assert_gpudirect(GpuDirect::DmaBuf, Flushed::AsNcclDecides);

    let choices = job.with_port_down("mlx5_1").start();
    assert_eq!(choices.rails("mlx5_0"), "mlx5_0; spares: none");
    assert_eq!(choices.rails("mlx5_4"), "mlx5_4; spares: mlx5_5");
}

#[test]
fn gb200_with_connectx_8_goes_through_data_direct_and_always_flushes() {
    let job = Job::on("gb200-connectx-8").verbs("dmabuf");
    let choices = job.start();
    choices.assert_devices(
        "mlx5_0_dma 0009:03:00.0 400 mlx5_0_dma, mlx5_1_dma; spares: none
         mlx5_1_dma 0009:03:00.0 400 mlx5_1_dma, mlx5_0_dma; spares: none
         mlx5_2_dma 0008:03:00.0 400 mlx5_2_dma, mlx5_3_dma; spares: none
         mlx5_3_dma 0008:03:00.0 400 mlx5_3_dma, mlx5_2_dma; spares: none
         mlx5_5_dma 0019:03:00.0 400 mlx5_5_dma, mlx5_6_dma; spares: none
         mlx5_6_dma 0019:03:00.0 400 mlx5_6_dma, mlx5_5_dma; spares: none
         mlx5_7_dma 0018:03:00.0 400 mlx5_7_dma, mlx5_8_dma; spares: none
         mlx5_8_dma 0018:03:00.0 400 mlx5_8_dma, mlx5_7_dma; spares: none",
    );
    assert_eq!(choices.guids_and_ports(), "1/1 1/2 21/1 21/2 101/1 101/2 121/1 121/2");
    choices.assert_gpudirect(GpuDirect::DmaBuf, Flushed::Always);

    // Another card's function may not reach this GPU at all.
    let job = job.with("NCCL_PROTO", NO_LL128);
    assert_eq!(job.start().rails("mlx5_0_dma"), "mlx5_0_dma, mlx5_1_dma; spares: none");

    let choices = job.with("NCCL_IB_DATA_DIRECT", "0").start();
    let expected = "mlx5_5, mlx5_6; spares: mlx5_7, mlx5_8, mlx5_0, mlx5_1, mlx5_2, mlx5_3";
    assert_eq!(choices.rails("mlx5_5"), expected);
    choices.assert_gpudirect(GpuDirect::DmaBuf, Flushed::AsNcclDecides);
}

#[test]
fn a_pod_stripes_over_the_virtual_functions_of_one_card() {
    let choices = Job::on("sriov-pod").verbs("dmabuf peermem").start();
    choices.assert_devices(
        "mlx5_23 0000:0c:00.2 200 mlx5_23, mlx5_19; spares: none
         mlx5_19 0000:0c:01.2 200 mlx5_19, mlx5_23; spares: none
         mlx5_21 0000:86:00.2 200 mlx5_21, mlx5_18; spares: none
         mlx5_18 0000:86:01.2 200 mlx5_18, mlx5_21; spares: none",
    );
    assert_eq!(choices.guids_and_ports(), "c/1 c/2 86/1 86/2");
    choices.assert_gpudirect(GpuDirect::Both, Flushed::AsNcclDecides);
}

#[test]
fn a_topology_file_that_lists_only_a_card_s_first_function_places_the_others() {
    let choices = Job::on("vm-with-dual-ports").verbs("dmabuf").with_topology_file().start();
    choices.assert_devices(
        "mlx5_0 0101:00:00.0 200 mlx5_0, mlx5_1, mlx5_2, mlx5_3; spares: none
         mlx5_1 0101:00:00.0 200 mlx5_1, mlx5_0, mlx5_2, mlx5_3; spares: none
         mlx5_2 0102:00:00.0 200 mlx5_2, mlx5_0, mlx5_1, mlx5_3; spares: none
         mlx5_3 0102:00:00.0 200 mlx5_3, mlx5_0, mlx5_1, mlx5_2; spares: none
         mlx5_4 0102:00:05.0 200 mlx5_4; spares: none",
    );
    assert_eq!(choices.guids_and_ports(), "101/1 101/2 102/1 102/2 103/1");
}

#[test]
fn a_single_device_is_placed_by_its_card_s_first_function_too() {
    let job = Job::on("vm-with-dual-ports").verbs("dmabuf").with("NCCL_IB_HCA", "mlx5_3");
    assert_eq!(job.start().bus_ids(), ["0102:00:01.2"]);
    assert_eq!(job.with_topology_file().start().bus_ids(), ["0102:00:00.0"]);
}
