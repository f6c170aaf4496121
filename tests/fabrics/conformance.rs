//! The whole conformance suite, through the shipped file.

use crate::{Settings, configure, for_each, succeed};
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
    ucx = crate::UCX
);

#[test]
#[ignore = "it needs libfabric 2.5; `make test-conda` runs it"]
fn passes_on_shm() {
    passes(crate::SHM);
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
