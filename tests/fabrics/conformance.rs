//! The whole conformance suite, through the shipped file.

use crate::{Settings, configure, for_each, succeed};
use std::path::Path;
use std::process::Command;
use weft_testing::in_guest;
use weft_testing::{library, program};

fn passes(settings: Settings) {
    let mut check = Command::new(program());
    check.args(["check", "--strict", "--timeout", "60s", "--plugin"]).arg(library());
    succeed(configure(&mut check, settings));
}
for_each!(passes:
    rxm = crate::RXM,
    net = crate::NET,
    net_rma = crate::NET_RMA,
    shm = crate::SHM,
    ucx = crate::UCX
);

/// With these segments UCX cuts messages within a word, as it does on RDMA cards.
#[test]
fn no_flag_overtakes_its_data_where_ucx_cuts_a_word() {
    let memcpy = Path::new(env!("CARGO_TARGET_TMPDIR")).join("tail_first.so");
    let source = weft_testing::root().join("tests/fabrics/stand-ins/tail_first.c");
    weft_testing::build_library(&source, &memcpy, &["-fno-builtin"]);
    let odd = [("UCX_TCP_TX_SEG_SIZE", "8195"), ("UCX_TCP_RX_SEG_SIZE", "8195")];
    for threshold in ["0", "inf"] {
        let mut check = Command::new(program());
        check.args(["check", "--case", "polled-buffer", "--plugin"]).arg(library());
        let settings = [crate::UCX, &odd, &[("UCX_RNDV_THRESH", threshold)]].concat();
        succeed(configure(&mut check, &settings).env("LD_PRELOAD", &memcpy));
    }
}

fn passes_between_two_soft_roce_devices(settings: Settings, options: &[&str]) {
    let mut guest = in_guest(2, program());
    guest.args("check --strict --timeout 120s --max-bytes 256K --peer-device 1".split(' '));
    guest.arg("--plugin").arg(library()).args(options);
    let settings = [settings, &[("WEFT_RAILS", "1"), ("RXE_GUEST_TIMEOUT", "1800")]].concat();
    let output = succeed(configure(&mut guest, &settings)).replace(":1", "");
    assert!(output.contains("rxe0 to rxe1"), "{output}");
}

fn the_main_cases_pass_on_soft_roce(settings: Settings) {
    passes_between_two_soft_roce_devices(settings, &["--case", "message,order,abort-midway"]);
}
for_each!(the_main_cases_pass_on_soft_roce: rxm = crate::VERBS_RXM, ucx = crate::UCX_RC);

fn every_case_passes_on_soft_roce(settings: Settings) {
    passes_between_two_soft_roce_devices(settings, &[]);
}
for_each!(every_case_passes_on_soft_roce:
    #[ignore = "slow under emulation; `make test-soft-roce` runs it"]
    rxm = crate::VERBS_RXM,
    #[ignore = "slow under emulation; `make test-soft-roce` runs it"]
    ucx = crate::UCX_RC
);
