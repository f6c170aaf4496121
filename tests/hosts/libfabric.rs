//! Hosts with EFA or Slingshot. Nothing here sets `NCCL_PROTO` or names a transport.

use crate::job::{Flushed, Job};
use crate::probe::GpuDirect;
use weft_testing::assert_says;

/// Its EFA has no RDMA write, and promises no whole 128-byte lines.
#[test]
fn p4d_has_gpudirect_under_simple_and_so_may_fail_over_to_any_efa() {
    let job = Job::on("aws-p4d").libfabric("efa hmem p2p").with_topology_file();
    let choices = job.start();
    choices.assert_devices(
        "rdmap16s27-rdm  0000:10:1b.0 100 rdmap16s27-rdm;  spares: rdmap32s27-rdm,  rdmap144s27-rdm, rdmap160s27-rdm
         rdmap32s27-rdm  0000:20:1b.0 100 rdmap32s27-rdm;  spares: rdmap16s27-rdm,  rdmap144s27-rdm, rdmap160s27-rdm
         rdmap144s27-rdm 0000:90:1b.0 100 rdmap144s27-rdm; spares: rdmap160s27-rdm, rdmap16s27-rdm,  rdmap32s27-rdm
         rdmap160s27-rdm 0000:a0:1b.0 100 rdmap160s27-rdm; spares: rdmap144s27-rdm, rdmap16s27-rdm,  rdmap32s27-rdm",
    );
    choices.assert_gpudirect(GpuDirect::Pointer, Flushed::AsNcclDecides);
    assert_eq!(choices.protocols.as_deref(), Some("Simple"));
    choices.assert_guids_are_unique_with(&job.on_next_host().start());
}

/// Its EFA writes whole 128-byte lines, so LL128 stays on.
#[test]
fn p5_stripes_over_the_four_efas_of_each_gpu() {
    let job = Job::on("aws-p5").libfabric("efa hmem p2p dmabuf write-lines");
    let choices = job.start();
    let mut expected = String::new();
    for first in [0x4f, 0x60, 0x71, 0x82, 0x93, 0xa4, 0xb5, 0xc6] {
        for bus in first..first + 4 {
            let name = |bus| format!("rdmap{bus}s0-rdm");
            let others: Vec<_> = (first..first + 4).filter(|&it| it != bus).map(name).collect();
            let (own, others) = (name(bus), others.join(", "));
            expected += &format!("{own} 0000:{bus:x}:00.0 100 {own}, {others}; spares: none\n");
        }
    }
    choices.assert_devices(&expected);
    choices.assert_gpudirect(GpuDirect::Both, Flushed::AsNcclDecides);
    assert_eq!(choices.protocols, None);
    choices.assert_guids_are_unique_with(&job.on_next_host().start());
}

/// The provider would claim to take a dma-buf, and register nothing.
#[test]
fn perlmutter_has_gpudirect_by_pointer_under_simple() {
    let job = Job::on("perlmutter").libfabric("cxi hmem p2p dmabuf");
    let choices = job.start();
    choices.assert_devices(
        "cxi3 0000:01:00.0 200 cxi3; spares: cxi2, cxi1, cxi0
         cxi2 0000:42:00.0 200 cxi2; spares: cxi3, cxi1, cxi0
         cxi1 0000:81:00.0 200 cxi1; spares: cxi3, cxi2, cxi0
         cxi0 0000:c2:00.0 200 cxi0; spares: cxi3, cxi2, cxi1",
    );
    choices.assert_gpudirect(GpuDirect::Pointer, Flushed::AsNcclDecides);
    assert_eq!(choices.protocols.as_deref(), Some("Simple"));
    choices.assert_guids_are_unique_with(&job.on_next_host().start());
}

#[test]
fn perlmutter_stays_on_host_memory_if_the_user_keeps_ll128() {
    let job = Job::on("perlmutter").libfabric("cxi hmem p2p dmabuf");
    let choices = job.with("NCCL_PROTO", "LL128,Simple").start();
    choices.assert_gpudirect(GpuDirect::Off, Flushed::AsNcclDecides);
    assert_says(&choices.log, &["set NCCL_PROTO=Simple"]);
}
