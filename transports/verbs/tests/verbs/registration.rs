//! The registration cache, as the card sees it.

use crate::stand_in::{Host, Run};

#[test]
fn a_part_is_registered_only_once_its_whole_is_gone() {
    let journal = Host::with_one_card().run("parts", &[]);
    let registrations = |len| journal.matches(&format!(" length={len} ")).count();
    assert_eq!([70001, 70002, 70003].map(registrations), [0, 1, 1], "{journal}");
}
